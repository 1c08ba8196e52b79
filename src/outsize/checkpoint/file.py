"""A file that weights are read from, for as long as a model lives."""

import errno
import io
import os
import stat
import weakref
from collections.abc import Iterable
from pathlib import Path

from outsize.errors import CheckpointError


class WeightFile:
    """A path, and the identity of the file that was there when its header was read.

    No descriptor is kept: a model may have more shards than the process may have open files. Each use opens the file
    and checks that it is still the same one, so a changed file gives an error and never a wrong number.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._name = os.fsencode(self.path)  # what the system calls take, without a conversion each time
        try:
            status = self.path.stat()
        except OSError as error:
            raise CheckpointError(f"Cannot open {str(path)!r}: {error.strerror}.") from error
        except ValueError as error:
            raise CheckpointError(f"Cannot open {str(path)!r}: {error}.") from error
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{str(path)!r} is not a regular file.")
        self.size = status.st_size
        self.owner = status.st_uid
        self._identity = _identity(status)
        _files.add(self)

    def hold(self) -> None:
        """From now on the file is reached through a descriptor, so it may lose its name."""
        with self.opened() as stream:
            descriptor = os.dup(stream.fileno())
        weakref.finalize(self, os.close, descriptor)
        self._name = b"/dev/fd/%d" % descriptor
        _files.discard(self)

    def opened(self) -> io.FileIO:
        """An object closes itself when Ctrl-C strikes before the caller has it. A bare descriptor would leak."""
        try:
            stream = io.FileIO(self._name)
        except OSError as error:
            raise self.unreadable(error) from error
        if _identity(os.fstat(stream.fileno())) != self._identity:
            stream.close()
            raise self._changed()
        return stream

    def check(self) -> None:
        """Comes before each use of a mapping: touching one whose file has shrunk would kill the process."""
        try:
            status = os.stat(self._name)  # noqa: PTH116
        except OSError as error:
            raise self.unreadable(error) from error
        if _identity(status) != self._identity:
            raise self._changed()

    def read_into(self, descriptor: int, buffer: memoryview, offset: int) -> None:
        """Fills `buffer`, except for any part that lies past the end of the file."""
        wanted = min(len(buffer), self.size - offset)
        done = 0
        while done < wanted:
            try:
                count = os.preadv(descriptor, [buffer[done:]], offset + done)
            except OSError as error:
                raise self.unreadable(error) from error
            if count == 0:
                break
            done += count
        if _identity(os.fstat(descriptor)) != self._identity:
            raise self._changed()
        if done < wanted:
            raise self.unreadable(OSError(errno.EIO, f"a read ended early, at byte {offset + done} of {self.size}"))

    def read(self, offset: int, nbytes: int) -> bytearray:
        buffer = bytearray(nbytes)
        with self.opened() as stream:
            self.read_into(stream.fileno(), memoryview(buffer), offset)
        return buffer

    def unreadable(self, error: OSError) -> CheckpointError:
        return CheckpointError(
            f"Cannot read {str(self.path)!r}: {error.strerror}. Weights are read in place, so the file must stay "
            "readable while the model is in use."
        )

    def _changed(self) -> CheckpointError:
        return CheckpointError(f"{str(self.path)!r} changed after the model was loaded from it. Load the model again.")


_files: "weakref.WeakSet[WeightFile]" = weakref.WeakSet()


def keep_readable(paths: Iterable[Path]) -> None:
    """Before these files are replaced: every model in this process that reads them keeps what they hold now."""
    identities = {_identity(path.stat()) for path in paths if path.exists()}
    # Not plain iteration, which fails if another thread opens a file meanwhile.
    for file in [reference() for reference in _files.data.copy()]:  # type: ignore[attr-defined]
        if file and file._identity in identities and os.path.exists(file._name):  # noqa: PTH110
            file.hold()


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns

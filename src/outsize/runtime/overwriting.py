"""Stops `torch.save` from destroying a file that weights stream from: it empties the file before it reads them."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from outsize.checkpoint.source import FileRange
from outsize.errors import CheckpointError
from outsize.runtime.compiled import live_backings


@cache
def guard_torch_save() -> None:
    open_writer = torch.serialization._open_zipfile_writer

    def open_unless_streamed(name_or_buffer: Any) -> Any:
        if isinstance(name_or_buffer, str | Path) and _is_streamed(Path(name_or_buffer)):
            raise CheckpointError(
                f"A model streams its weights from {str(name_or_buffer)!r}, so it cannot be overwritten. "
                "Save under another name."
            )
        return open_writer(name_or_buffer)

    torch.serialization._open_zipfile_writer = open_unless_streamed


def _is_streamed(path: Path) -> bool:
    leaves = (leaf for backing in live_backings() for leaf in backing.weight.source.leaves())
    for file in {leaf.file for leaf in leaves if isinstance(leaf, FileRange)} if path.exists() else ():
        with suppress(OSError):
            if path.samefile(file.path):
                return True
    return False

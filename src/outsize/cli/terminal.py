"""Printing of text that others wrote: a model's output, its names, and errors that quote them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

import typer
from rich.console import Console
from rich.text import Text

from outsize.errors import OutsizeError

# A terminal obeys these rather than showing them. Carriage returns are dropped, so that CRLF text reads normally.
_CONTROLS = {
    code: "" if chr(code) == "\r" else f"\\x{code:02x}"
    for code in (*range(0x20), *range(0x7F, 0xA0))
    if chr(code) not in "\n\t"
}


def print_output(text: str, *, end: str = "\n") -> None:
    print(_printable(text, sys.stdout), end=end, flush=True)


def print_note(text: str, *, style: str = "dim") -> None:
    Console(stderr=True).print(Text(_printable(text, sys.stderr), style=style), soft_wrap=True)


@contextmanager
def errors_as_messages() -> Iterator[None]:
    try:
        yield
    except OutsizeError as error:
        print_note(f"error: {error}", style="red")
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        raise typer.Exit(130) from None


def _printable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return text.translate(_CONTROLS).encode(encoding, "backslashreplace").decode(encoding)

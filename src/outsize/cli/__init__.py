"""The `outsize` command: a thin layer over the public API."""

from outsize.cli.commands import app

__all__ = ["app"]

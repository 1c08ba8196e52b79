"""Starts the `outsize` command. It lies outside the package, since importing that takes seconds."""

import signal


def main() -> None:
    """While it imports, Ctrl-C ends the process outright: torch can turn a KeyboardInterrupt into other errors."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:  # a background job ignores the signal
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from outsize.cli import app

    signal.signal(signal.SIGINT, handler)
    app(prog_name="outsize")

"""Protection of the files that commands write: no accidental overwrite, and no partial file after a signal."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from tldp_pricing.errors import TldpError

_SIGNAL_EXIT_CODE_OFFSET = 128

ForceOption = Annotated[bool, typer.Option("--force", help="Replace an output file that already exists.")]


def check_output_path(path: Path | None, *, force: bool) -> None:
    """Raise `TldpError` if `path` exists and `force` is False, so that a command fails before it does any work."""
    if path and not force and os.path.lexists(path):
        raise TldpError(f"{path} exists; specify another file, or overwrite it with --force")


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Raise `SystemExit` on SIGTERM or SIGHUP, so that the context managers in the block delete their temporary files.

    A signal that the process ignores, as under `nohup`, stays ignored.
    """
    exit_code = 0

    def handle_signal(signal_number: int, _: object) -> None:
        nonlocal exit_code
        if not exit_code:  # A second signal must not interrupt the cleanup.
            exit_code = _SIGNAL_EXIT_CODE_OFFSET + signal_number
            sys.exit(exit_code)

    signals = (signal.SIGTERM, signal.SIGHUP) if os.name == "posix" else (signal.SIGTERM,)
    handled_signals = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]
    for number in handled_signals:
        signal.signal(number, handle_signal)
    try:
        yield
    finally:
        for number in handled_signals:
            signal.signal(number, signal.SIG_DFL)
        if exit_code:  # sqlite3 replaces an exception in a callback with its own error.
            sys.exit(exit_code)

"""The CLI entry point: registers the commands, and reports a user-facing error as one line without a traceback."""

import atexit
import gc
import io
import os
import pkgutil
import sys
from importlib import import_module

import typer

from tldp_pricing.cli import commands
from tldp_pricing.errors import TldpError


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("tldp-pricing"))
        raise typer.Exit


def _handle_global_options(
    _: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version and exit."),
) -> None:
    """Price a new market from the history of related ones. Start with `tldp demo`."""


def main() -> None:
    # Must precede the numpy import. Its thread pools would contend with the event loop, and make floating-point
    # sums depend on the core count.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    # The interpreter's final garbage collection would spend 0.3 s on the objects of the imported modules.
    atexit.register(gc.freeze)
    # Names from a config or a file may not be encodable in the locale's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_handle_global_options)
    for module in pkgutil.iter_modules(commands.__path__):
        app.command(module.name.replace("_", "-"))(import_module(f"{commands.__name__}.{module.name}").run_command)
    try:
        app(prog_name="tldp")
    except TldpError as error:
        sys.exit(f"tldp: {error}")
    except MemoryError:
        sys.exit("tldp: out of memory; raise the memory limit, or remove old rows and unused columns from the input")
    except OSError as error:
        sys.exit(f"tldp: {error.filename}: {error.strerror}" if error.filename else f"tldp: {error}")

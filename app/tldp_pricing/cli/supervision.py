"""Reports a command's termination for lack of memory, which the terminated process cannot report itself.

Native code aborts when an allocation fails, and the kernel sends SIGKILL at a container's memory limit.
"""

import os
import signal
import sys
import threading

from tldp_pricing.errors import TldpError

_SIGNAL_EXIT_CODE_OFFSET = 128


def continue_in_child_process() -> None:
    """Fork, and return in the child only. Call this before importing polars, whose threads do not survive a fork.

    The parent exits with the child's status, or raises TldpError if the child was aborted or killed.
    """
    if not hasattr(os, "fork"):
        return
    read_descriptor, write_descriptor = os.pipe()
    child_pid = os.fork()
    if child_pid == 0:
        os.close(write_descriptor)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=_exit_with_parent, args=(read_descriptor,), daemon=True).start()
        return
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    if -exit_code in (signal.SIGABRT, signal.SIGKILL):
        raise TldpError(
            f"the command was terminated by {signal.Signals(-exit_code).name}, most likely because it ran out of "
            "memory; raise the memory limit, or remove old rows and unused columns from the history file"
        )
    sys.exit(exit_code if exit_code >= 0 else _SIGNAL_EXIT_CODE_OFFSET - exit_code)


def _exit_with_parent(read_descriptor: int) -> None:
    os.read(read_descriptor, 1)  # Nothing is written, so this returns when the parent exits.
    os._exit(1)

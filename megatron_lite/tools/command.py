"""The wrapper of every tool's `main`, which reports bad input as one message and an exit status."""

import atexit
import functools
import io
import signal
import sys
from collections.abc import Callable, Sequence

from megatron_lite.messages import discard_output, explain, log_to_console
from megatron_lite.model.recipe import naming_faults_of_recipes

# What a shell reports for a process that the signal killed.
_BROKEN_PIPE_STATUS = 128 + signal.SIGPIPE
_INTERRUPTED_STATUS = 128 + signal.SIGINT


def command(tool: Callable[[Sequence[str]], None]) -> Callable[..., int]:
    """Turn `tool(argv)` into a console script's `main(argv=None)`, which returns the exit status.

    A fault that the user can mend becomes one line on standard error. A bug keeps its traceback.
    """

    @functools.wraps(tool)
    def main(argv: Sequence[str] | None = None) -> int:
        if argv is None:
            argv = sys.argv[1:]
        try:
            log_to_console()
            if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack some characters
                sys.stdout.reconfigure(errors="backslashreplace")
            with naming_faults_of_recipes():
                tool(argv)
            sys.stdout.flush()
        except BrokenPipeError:  # as in `| head`: the reader has what it wanted
            discard_output()
            return _BROKEN_PIPE_STATUS
        except (Exception, KeyboardInterrupt) as error:
            message = explain(error)
            if message is None:
                raise
            if isinstance(error, OSError) and not error.filename:
                # Standard output itself may have failed, and would fail again at exit.
                atexit.register(discard_output)
            print(f"error: {message}", file=sys.stderr)
            if isinstance(error, KeyboardInterrupt):
                return _INTERRUPTED_STATUS
            return 1
        return 0

    return main

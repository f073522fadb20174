"""What every tool shares: bad input ends it with one message and a non-zero status."""

import atexit
import functools
import io
import sys
from collections.abc import Callable, Sequence

from megatron_lite.messages import discard_output, explain, log_to_console
from megatron_lite.model.recipe import naming_faults_of_recipes


def command(run: Callable[[Sequence[str]], None]) -> Callable[..., int]:
    """Turn `run(argv)` into a console script's `main(argv=None)`, which returns the status."""

    @functools.wraps(run)
    def main(argv: Sequence[str] | None = None) -> int:
        try:
            log_to_console()
            if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack some characters
                sys.stdout.reconfigure(errors="backslashreplace")
            with naming_faults_of_recipes():
                run(sys.argv[1:] if argv is None else argv)
            sys.stdout.flush()
        except BrokenPipeError:  # as in `| head`: the reader has what it wanted
            discard_output()
            return 141
        except (Exception, KeyboardInterrupt) as error:
            message = explain(error)
            if message is None:
                raise
            if isinstance(error, OSError) and not error.filename:  # perhaps of the output itself
                atexit.register(discard_output)
            print(f"error: {message}", file=sys.stderr)
            return 130 if isinstance(error, KeyboardInterrupt) else 1
        return 0

    return main

"""The entry point of the `jaxreg` command."""

import argparse
import atexit
import contextlib
import gc
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator

from jaxreg.cli.arguments import UsageError, parse_arguments
from jaxreg.cli.messages import format_error, print_diagnostic, translate_remedies
lazy from jaxreg.cli.cache import enable_cache, handle_cache_warning
lazy from jaxreg.cli.compare import run_compare
lazy from jaxreg.cli.fit import run_fit

# The last two are the exit statuses that a shell reports for SIGINT and SIGPIPE.
EXIT_FAILURE, EXIT_USAGE, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 1, 2, 130, 141

_GC_THRESHOLD = 200_000


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return its exit status. An error prints one line on standard error."""
    if argv is None:  # the process ends with the command
        # Collecting the objects of JAX's modules, as they load and at exit, takes a tenth of a run.
        gc.set_threshold(_GC_THRESHOLD)
        atexit.register(gc.freeze)
    try:
        with _propagate_interrupts():
            _run_command(parse_arguments(argv))
    except UsageError as error:
        print_diagnostic("error", error)
        return EXIT_USAGE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        return EXIT_BROKEN_PIPE
    except Exception as error:
        print_diagnostic("error", format_error(error))
        return EXIT_FAILURE
    return 0


def _run_command(args: argparse.Namespace) -> None:
    if sys.stdout is None:
        raise OSError("standard output is closed")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a column name may not be encodable
    # OpenBLAS's threads would compete with XLA's. It reads the variable once, when it loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if warning := enable_cache():
        print_diagnostic("warning", warning)
    with (
        warnings.catch_warnings(action="default", category=UserWarning),
        contextlib.redirect_stdout(io.StringIO()) as output,  # a failed command prints no result
    ):
        warnings.showwarning = _show_warning
        (run_fit if args.command == "fit" else run_compare)(args)
    try:
        print(output.getvalue(), end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes on exit
        raise


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if not handle_cache_warning(str(message)):
        print_diagnostic("warning", translate_remedies(str(message)))


@contextlib.contextmanager
def _propagate_interrupts() -> Iterator[None]:
    """Raise KeyboardInterrupt after SIGINT, even if a library replaces or ignores the exception.

    DuckDB and extension modules replace it, and Python ignores it in JAX's garbage-collector hook.
    """
    is_interrupted = False

    def handle_signal(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        raise KeyboardInterrupt

    def handle_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()
        else:
            previous_hook(unraisable)

    previous_handler, previous_hook = signal.getsignal(signal.SIGINT), sys.unraisablehook
    is_main_thread = threading.current_thread() is threading.main_thread()
    if previous_handler is not signal.default_int_handler or not is_main_thread:
        yield
        return
    signal.signal(signal.SIGINT, handle_signal)
    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        sys.unraisablehook = previous_hook
        if is_interrupted:
            raise KeyboardInterrupt

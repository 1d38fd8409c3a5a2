"""The command line of `fastci`, and the one place where failures become exit statuses."""

import argparse
import importlib
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from types import ModuleType

from fastci_action.errors import UserError

_PYTEST_ARGS = "[-- PYTEST_ARGS]"
# Each is a module of `commands/`, with `add_arguments` and `main`.
_COMMANDS = {
    "demo": ("", "Test a faulty pull request on the bundled example."),
    "record": (_PYTEST_ARGS, "Store what each test depends on, running those that need it."),
    "plan": (_PYTEST_ARGS, "Decide which tests a change needs, and run none."),
    "run": (_PYTEST_ARGS, "Run the tests that a change needs, and report."),
    "split": (_PYTEST_ARGS, "Assign the tests of a run or a recording to shards of equal time."),
    "explain": (
        f"SUBJECT {_PYTEST_ARGS}",
        "Show why a test is selected, or what a line would select.",
    ),
    "replay": (f"A..B {_PYTEST_ARGS}", "Measure FastCI beside the full suite on past commits."),
    "doctor": (_PYTEST_ARGS, "Say what FastCI finds here, and what is missing."),
    "merge": ("PATH...", "Join shards or suites into one report, or one store."),
    "comment": ("REPORT", "Post a report on a pull request, or update it."),
    "sim": ("-- COMMAND", "Run any command on simulated GPUs."),
    "diagnose": ("DIR", "Find the culprit in the dumps or traces of a real job."),
    "cluster": ("", "Size a fabric, and estimate training on it."),
}
_EXIT_STATUSES = (
    "Exit status: 0 all well, 1 a test failed or a fault was diagnosed, "
    "2 bad input or FastCI's own failure."
)


def main(argv: Sequence[str]) -> int:
    own, passed_on = list(argv), None
    if "--" in own:
        own, passed_on = own[: own.index("--")], own[own.index("--") + 1 :]
    arguments = _parser(chosen=own[0] if own else "").parse_args(own)
    arguments.passed_on = passed_on
    return exit_status(lambda: _module_of(arguments.command).main(arguments))


def _module_of(command: str) -> ModuleType:
    """Imported late, so that each command pays only for the libraries that it uses."""
    return importlib.import_module(f"fastci_action.commands.{command}")


def exit_status(job: Callable[[], int]) -> int:
    # A cancelled CI job or a closed terminal. Unwinding the stack is what stops the tests.
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        return job()
    except KeyboardInterrupt:
        print("fastci: interrupted", file=sys.stderr)
        return 130
    except (UserError, OSError) as error:
        text = f"fastci: {error}"
    except Exception:
        text = f"{traceback.format_exc()}fastci: this is a fault in FastCI; please report it."
    from fastci_action.support.redaction import redacted

    print(redacted(text), file=sys.stderr)
    return 2


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # slow to import

        print(f"fastci {version('fastci')}")
        parser.exit()


def _parser(chosen: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fastci",
        description="Runs the tests that a change can break, on simulated GPUs if need be.",
        epilog=_EXIT_STATUSES,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    for name, (tail, summary) in _COMMANDS.items():
        usage = f"%(prog)s [options] {tail}"
        command = commands.add_parser(
            name, help=summary, description=summary, usage=usage, epilog=_EXIT_STATUSES
        )
        if name == chosen:
            _module_of(name).add_arguments(command)
    return parser

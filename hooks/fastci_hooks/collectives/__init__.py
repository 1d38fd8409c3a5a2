"""Finds collectives that only some ranks reach, and asynchronous work that nothing waits for."""

import argparse
import gc
import sys
from pathlib import Path

from fastci_action.cli import exit_status
from fastci_hooks.collectives.findings import Finding, unsilenced
from fastci_hooks.collectives.scopes import UNREADABLE, module_at
from fastci_hooks.collectives.unmatched import unmatched_collectives
from fastci_hooks.collectives.unwaited import unwaited_work


def main() -> int:
    parser = argparse.ArgumentParser(prog="fastci-check-collectives", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    files = parser.parse_args().files
    gc.disable()  # syntax trees are a great many objects, and all are kept
    return exit_status(lambda: _check(files))


def findings_in(file: Path) -> list[Finding]:
    module = module_at(file.resolve())
    return unsilenced([*unmatched_collectives(module), *unwaited_work(module)], file.read_bytes())


def _check(files: list[Path]) -> int:
    statuses = set()
    for file in files:
        try:
            findings = findings_in(file)
        except UNREADABLE as error:
            print(f"{file}: not checked: {_explained(error)}", file=sys.stderr)
            statuses.add(2)
            continue
        for rule, node, message, _ in findings:
            print(f"{file}:{node.lineno}:{node.col_offset + 1}: {rule}: {message}")
            statuses.add(1)
    if 1 in statuses:
        print("Where that is intended, end the line with `# fastci: ignore[RULE]`.")
    return max(statuses, default=0)


def _explained(error: Exception) -> str:
    if isinstance(error, OSError):
        return str(error.strerror)
    if not isinstance(error, SyntaxError) or not error.lineno:
        return str(error) or "it is nested too deeply"
    return (
        "Python {}.{} cannot parse ".format(*sys.version_info)
        + f"line {error.lineno}: {error.msg}. If the syntax is newer than that, "
        "set the hook's `language_version` to the project's Python."
    )

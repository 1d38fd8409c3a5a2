"""FastCI's end of the analyser, a process in the project's interpreter."""

import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from hashlib import blake2b
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any

import msgspec

from fastci_action.errors import UserError
from fastci_action.evidence.arcs import Arc
from fastci_action.evidence.model import PytestCov
from fastci_action.project.environment import INJECTED_PATH
from fastci_action.project.interpreter import Interpreter
from fastci_action.source.statements import Statements

_PACKAGE = INJECTED_PATH / "_fastci"
_ANALYSIS = _PACKAGE / "analysis"


def outline_version(interpreter: Interpreter) -> str:
    """Changes whenever the same source could get another outline."""
    code = b"".join((_ANALYSIS / name).read_bytes() for name in ("outline.py", "scopes.py"))
    return blake2b(code + bytes(interpreter.version), digest_size=8).hexdigest()


class Analyser(ExitStack):
    """Starts on first use, unless it is told to get ready."""

    def __init__(self, python: str, environment: Mapping[str, str]) -> None:
        super().__init__()
        self._python, self._environment = python, environment
        self._process: subprocess.Popen[bytes] | None = None
        self._turn = Lock()  # a recording also asks from a thread, and answers do not say whose

    def get_ready(self) -> None:
        """Its start is a third of a run that has no test to wait for."""
        self._process = self._start()

    def outline(self, source: bytes) -> bytes:
        """An `Outline` as JSON, which is also how the store keeps it."""
        return self._ask("outline", source)

    def statements_of(
        self, root: Path, paths: list[str], tests: list[str]
    ) -> dict[str, Statements]:
        """Leaves out the files that the project's coverage settings do not count."""
        if not paths:
            return {}
        answer = self._ask_coverage("measure", str(root), paths, tests)
        return {path: Statements.of(*lines) for path, lines in answer.items()}

    def gaps(
        self, root: Path, options: PytestCov, ran: dict[str, tuple[list[int], set[Arc]]]
    ) -> dict[str, tuple[int, tuple[str, ...]]]:
        """A `Floor`'s files."""
        answer = self._ask_coverage("gaps", str(root), options, ran)
        return {path: (total, tuple(missed)) for path, (total, missed) in answer.items()}

    def _ask_coverage(self, question: str, *details: object) -> Any:
        answer = msgspec.json.decode(self._ask(question, str(Path.cwd()), *details))
        if isinstance(answer, str):
            raise UserError(f"coverage.py refuses the project's settings for it: {answer}")
        return answer

    def _ask(self, *question: object) -> bytes:
        with self._turn:
            process = self._process = self._process or self._start()
            assert process.stdin
            assert process.stdout
            process.stdin.write(msgspec.json.encode(question) + b"\n")
            process.stdin.flush()
            if answer := process.stdout.readline():
                return answer
            problem = process.communicate()[1].decode(errors="replace")
        raise RuntimeError(f"the analyser stopped\n{problem}")

    def _start(self) -> subprocess.Popen[bytes]:
        specs = filter(None, map(find_spec, ("coverage", "tomli")))
        lent = [_PACKAGE, *(Path(str(spec.origin)).parent for spec in specs)]
        # -I and -S: neither the project nor its environment is imported.
        command = [self._python, "-I", "-S", str(_ANALYSIS / "analyser.py"), *map(str, lent)]
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=self._environment
        )
        self.enter_context(process)
        self.callback(process.kill)  # it has nothing to save, and is slow to end by itself
        return process

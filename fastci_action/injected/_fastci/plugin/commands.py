"""The commands in the settings, as pytest's tests."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from typing import Any

import pytest

_RANKS = "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"
_OF_LAUNCHER = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)$|MASTER_|TORCHELASTIC_")


class Command(pytest.Item):
    def __init__(self, *, command: str, **options: Any) -> None:
        super().__init__(**options)
        self.command = command

    def runtest(self) -> None:
        variables = dict(os.environ)
        if "FASTCI_LAUNCHER" in variables:  # the command has a launcher of its own, or needs none
            if any(variables.get(name, "0") != "0" for name in _RANKS):
                return
            variables = {n: value for n, value in variables.items() if not _OF_LAUNCHER.match(n)}
        # As in the activated environment, where `python` and `torchrun` are the project's.
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        done = subprocess.run(
            self.command,
            shell=True,
            cwd=self.path.parent,
            env={**variables, "PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if done.returncode:
            output = done.stdout.decode(errors="replace")
            pytest.fail(f"{output}\n{self.command} exited with {done.returncode}", pytrace=False)

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.name


def commands_of(session: pytest.Session, commands: dict[str, str]) -> list[pytest.Item]:
    settings = session.config.invocation_params.dir / "pyproject.toml"
    return [
        Command.from_parent(
            session, name=name, nodeid=f"commands::{name}", path=settings, command=command
        )
        for name, command in commands.items()
    ]

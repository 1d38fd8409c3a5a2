"""What the jobs of a sharded suite hand each other. action.yml moves the folders."""

import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from fastci_action.action import inputs
from fastci_action.errors import UserError
from fastci_action.publish import workflow
from fastci_action.shards.model import Shard, Share, read_share

SPLIT, REPORT, PART, KEY = "split.json", "report.json", "part", "key"


@dataclass(frozen=True)
class Artifacts:
    folder: Path = field(default_factory=inputs.folder)

    def ask_for(self, sender: str) -> None:
        """`sender` is a pattern. That it matches nothing is no error."""
        shutil.rmtree(self.folder / "inbox", ignore_errors=True)
        workflow.set_outputs(download=self._name(sender), inbox=self.folder / "inbox")

    def outbox(self, sender: str) -> Path:
        """An empty folder, which is uploaded even if the step fails."""
        shutil.rmtree(self.folder / "outbox", ignore_errors=True)
        (own := self.folder / "outbox" / sender).mkdir(parents=True)
        workflow.set_outputs(upload=self._name(sender), outbox=own.parent)
        return own

    def as_planned(self, shard: Shard) -> Shard | Share:
        file = self.folder / "inbox" / "plan" / SPLIT
        return read_share(shard, file) if file.exists() else shard

    def of_shards(self, name: str) -> list[Path]:
        if found := sorted(self.folder.glob(f"inbox/shard-*/{name}")):
            return found
        raise UserError(
            "no shard left a result. If they ran, give this step the same name as theirs, "
            "and the same matrix but for the shard."
        )

    def recorded(self) -> tuple[str, str]:
        """The key under which the shards looked for evidence, and their commit."""
        told = {file.read_text(errors="replace") for file in self.of_shards(KEY)}
        found = re.fullmatch(r"(fastci-\d+-[0-9a-f]+) ([0-9a-f]*)", told.pop())
        if told or not found:
            raise UserError(
                "the shards are of different suites or commits. Give each suite its own name."
            )
        return found[1], found[2]

    def _name(self, sender: str) -> str:
        """Not `fastci-*`, which workflows use for whole reports. It takes no checkout to know."""
        return f"fastci.{inputs.name_digest()}.{sender}"

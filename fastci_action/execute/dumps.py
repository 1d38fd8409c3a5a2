"""On real GPUs, has NCCL's Flight Recorder say why a test hung."""

from contextlib import suppress
from pathlib import Path

from c4 import Diagnosis


class Dumps:
    def __init__(self, folder: Path, root: Path, is_on: bool) -> None:
        self.diagnoses: dict[str, tuple[Diagnosis, ...]] = {}  # by test
        self.environment: dict[str, str] = {}
        self._folder, self._root = folder, root
        if is_on:
            from c4.dumps import dump_environment

            self.environment = dump_environment(folder)

    def after(self, test: str, failed: bool, is_stuck: bool = False) -> None:
        """NCCL dumps by itself when it times out. Ranks that are still stuck must be asked."""
        if not self.environment:
            return
        from c4.dumps import Unreadable, diagnose_folder, request_dumps

        if is_stuck:
            request_dumps(self._folder)
        files = [each for each in self._folder.iterdir() if each.is_file()]
        if failed and files:
            with suppress(Unreadable):
                self.diagnoses[test] = tuple(diagnose_folder(self._folder, self._root).diagnoses)
        for file in files:
            file.unlink()

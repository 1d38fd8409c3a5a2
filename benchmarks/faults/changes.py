"""Changes to whole files, and those that undo a fix from the project's history."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

_HUNK = re.compile(r"^@@.*\n((?:[ +-].*\n)+)", re.MULTILINE)


@dataclass(frozen=True)
class Change:
    kind: str
    where: str
    files: dict[str, str | None] = field(compare=False)  # None deletes one
    lines: range = range(0)  # of its one file, if it can only matter once a test has run one

    def __str__(self) -> str:
        return f"{self.kind}: {self.where}"

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = {
            path: Path(path).read_text() if Path(path).exists() else None for path in self.files
        }
        _write(self.files)
        try:
            yield
        finally:
            _write(before)


def reverted_fixes(source: str) -> Iterator[Change]:
    """Each fix that came with a test, undone in those hunks that the source still has."""
    words = r"--grep=fix\|bug\|correct\|regression\|resolve\|close\|handle"
    options = ["--no-merges", "--regexp-ignore-case", words, "--format=%x01%h %s"]
    log = subprocess.check_output(
        ["git", "log", *options, "--patch", "--unified=1"], text=True, errors="replace"
    )
    texts = {file: file.read_text() for file in sorted(Path(source).rglob("*.py"))}
    seen = set()
    for commit in log.split("\x01")[1:]:
        title, *patches = commit.split("\ndiff --git ")
        files, has_test = {}, any("test" in each.partition("\n")[0] for each in patches)
        for patch in patches if has_test else ():
            name = Path(patch.partition("\n")[0]).name  # its folder may have moved since
            for hunk in _HUNK.findall(patch + "\n"):
                fixed, broken = (_side(hunk, sign) for sign in "+-")
                for file in (f for f in texts if f.name == name and "tests" not in f.parts):
                    text = files.get(str(file), texts[file])
                    if fixed.strip() and text.count(fixed) == 1:
                        files[str(file)] = text.replace(fixed, broken)
        if files and (key := tuple(files.values())) not in seen:
            seen.add(key)
            yield Change("reverted fix", title.strip()[:70], files)


def _side(hunk: str, sign: str) -> str:
    return "".join(line[1:] for line in hunk.splitlines(keepends=True) if line[0] in f" {sign}")


def _write(files: dict[str, str | None]) -> None:
    for path, text in files.items():
        file = Path(path)
        if text is None:
            file.unlink()
            continue
        earlier = file.stat().st_mtime if file.exists() else 0
        file.write_text(text)
        # Python trusts its bytecode if the size and the second are the same.
        os.utime(file, (max(earlier + 1, file.stat().st_mtime),) * 2)

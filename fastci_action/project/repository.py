"""The git repository: its files as they are on disk, and how they differ from a base."""

import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha1
from pathlib import Path

import git

from fastci_action.errors import UserError
from fastci_action.project.environment import git_environment
from fastci_action.project.vault import Vault
from fastci_action.source.lines import Lines, span

_EXECUTABLE, _LINK, _SUBMODULE = "100755", "120000", "160000"  # git's modes
_RECENT_COMMITS = 200
_HUNK = re.compile(r"^@@ -\S+ \+(\d+)(?:,(\d+))? @@", re.MULTILINE)
# What running tests leaves behind, in a project that does not ignore it.
_LEFTOVERS = ("__pycache__/", "*.egg-info/", ".coverage", ".coverage.*")


@dataclass(frozen=True)
class Change:
    """The difference between the point where a branch left its base and the files on disk."""

    base: str  # a commit
    before: dict[str, str | None]  # each changed file's hash at the base; None for a new one
    lines: dict[str, Lines]  # the new and edited lines of each Python file


class Repository:
    def __init__(self, folder: Path) -> None:
        try:
            self._repo = git.Repo(folder, search_parent_directories=True)
            self._repo.git.update_environment(**git_environment(folder))
            self.root = Path(self._repo.git.rev_parse("--show-toplevel")).resolve()
        except git.InvalidGitRepositoryError:
            raise UserError(
                f"{folder} is not in a git repository. Run FastCI in the project's checkout."
            ) from None
        except git.GitCommandError as error:
            raise UserError(f"git cannot read the repository: {_said(error)}") from error

    def close(self) -> None:
        """Ends the git process that serves objects."""
        self._repo.git.clear_cache()

    @property
    def head(self) -> str:
        """Empty before the first commit."""
        return self.commit("HEAD") or ""

    def files(self, besides: Path, tracked_only: bool = False) -> dict[str, str]:
        """Git's hash of each file that is tracked or not ignored, as it is on disk."""
        entries = {}
        for entry in self._list("--stage"):
            details, _, path = entry.partition("\t")
            mode, digest, _ = details.split()
            entries[path] = mode, digest
        plain = []
        for path in {*self._list("--modified"), *(() if tracked_only else self.untracked(besides))}:
            file, (mode, _) = self.root / path, entries.pop(path, ("", ""))
            if file.is_symlink():
                entries[path] = _LINK, _blob_hash(os.readlink(file))
            elif mode == _SUBMODULE:
                entries[path] = mode, "modified"
            elif file.is_file() and "\n" not in path:
                plain.append(path)
        for path, digest in zip(plain, self._hash(plain), strict=True):
            entries[path] = _EXECUTABLE if os.access(self.root / path, os.X_OK) else "", digest
        return dict(_entry(path, *entries[path]) for path in sorted(entries))

    def untracked(self, besides: Path) -> list[str]:
        """But for what is ignored, in a virtual environment, or in the folder `besides`."""
        leftovers = [f"--exclude={pattern}" for pattern in _LEFTOVERS]
        found = self._list("--others", "--exclude-standard", *leftovers)
        environments = [p.removesuffix("pyvenv.cfg") for p in found if p.endswith("/pyvenv.cfg")]
        foreign = (*environments, os.path.relpath(besides, self.root) + "/")
        return [path for path in found if not path.startswith(foreign)]

    def differing(self, *revisions: str) -> list[str]:
        """The tracked files that differ between the disk and the index, or a given commit."""
        return _split(self._repo.git.diff("--name-only", "--no-renames", "-z", *revisions, "--"))

    def commit_of_index(self) -> str:
        """A new one, on no branch."""
        identity = {"NAME": "FastCI", "EMAIL": "fastci@localhost"}
        env = {f"GIT_{who}_{k}": v for who in ("AUTHOR", "COMMITTER") for k, v in identity.items()}
        options = "--no-gpg-sign", "-p", "HEAD", "-m", "What is staged"
        return str(self._repo.git.commit_tree(*options, self._repo.git.write_tree(), env=env))

    def work_trees(self) -> list[Path]:
        """The main one first."""
        lines = self._repo.git.worktree("list", "--porcelain").splitlines()
        return [Path(each[9:]).resolve() for each in lines if each.startswith("worktree ")]

    @cached_property
    def vault(self) -> Vault:
        return Vault(Path(self._repo.common_dir, "fastci"))

    def hashes_at(self, commit: str) -> set[str]:
        """Of its files. There are none if the clone lacks it."""
        found = self.commit(commit) if commit else None
        return set(self._tree(found).values()) if found else set()

    def uncommitted(self, files: Mapping[str, str]) -> set[str]:
        """Those whose content only this clone may have."""
        committed = self.hashes_at("HEAD")
        return {path for path, digest in files.items() if digest not in committed}

    def _tree(self, commit: str) -> dict[str, str]:
        files: dict[str, str] = {}
        for entry in _split(self._repo.git.ls_tree("-rz", "--full-tree", commit)):
            details, _, path = entry.partition("\t")
            mode, _, digest = details.split()
            files.update([_entry(path, mode, digest)])
        return files

    def change_since(self, ref: str, files: dict[str, str]) -> Change:
        base = self._branch_point(ref)
        at_base = self._tree(base)
        changed = {path for path, _ in at_base.items() ^ files.items()}
        # A file that was only moved has no new lines.
        moved = {at_base[path] for path in changed if path not in files}
        lines = {
            path: self._new_lines(base, path) if path in at_base else self._all_lines(path)
            for path in changed
            if path.endswith(".py") and path in files and files[path] not in moved
        }
        return Change(base, {path: at_base.get(path) for path in sorted(changed)}, lines)

    def past_of(self, base: str) -> dict[str, list[str]]:
        """For each file, the subjects of those of the latest commits that touched it."""
        options = (f"--max-count={_RECENT_COMMITS}", "--no-renames", "--name-only", "-z")
        log = self._repo.git.log(*options, "--format=%x01%s", base, "--", with_exceptions=False)
        subjects: dict[str, list[str]] = {}
        for subject, *paths in (each.split("\0") for each in log.split("\x01")):
            for path in paths:
                subjects.setdefault(path.lstrip("\n"), []).append(subject)
        return subjects

    def blob(self, digest: str) -> bytes:
        content: bytes = self._repo.git.get_object_data(digest)[3]
        return content

    def fetch_with_parents(self, commit: str) -> None:
        """Deepens a shallow clone. A failure shows later, as a base that cannot be found."""
        if self._repo.git.rev_parse("--is-shallow-repository") == "true":
            self._repo.git.fetch("--no-tags", "--depth=2", "origin", commit, with_exceptions=False)

    def parents(self) -> list[str]:
        """Of HEAD, also where a shallow clone lacks them."""
        return [parent.hexsha for parent in self._repo.head.commit.parents]

    def merge_base(self, ref: str, other: str = "HEAD") -> str:
        """Empty if there is none in this clone."""
        commit = self.commit(ref)
        return (
            str(self._repo.git.merge_base(commit, other, with_exceptions=False)) if commit else ""
        )

    def _branch_point(self, ref: str) -> str:
        if base := self.merge_base(ref):
            return base
        if self.commit(ref):
            raise UserError(
                f"{ref!r} and HEAD have no commit in common here. "
                "If this is a shallow clone, run: git fetch --unshallow"
            )
        remote = f"origin/{ref}"
        hint = f"Did you mean {remote}?" if self.commit(remote) else "Check it, or fetch it."
        raise UserError(f"the base {ref!r} is no branch, tag or commit here. {hint}")

    def commit(self, ref: str) -> str | None:
        options = ("--verify", "--quiet", "--end-of-options")
        return (
            self._repo.git.rev_parse(*options, f"{ref}^{{commit}}", with_exceptions=False) or None
        )

    def _new_lines(self, base: str, path: str) -> Lines:
        options = ("--unified=0", "--inter-hunk-context=0", "--no-color", "--no-ext-diff", "--text")
        patch = self._repo.git.diff(*options, "--no-textconv", base, "--", f":(literal){path}")
        hunks = ((int(first), int(count or 1)) for first, count in _HUNK.findall(patch))
        return sum(span(first, first + count - 1) for first, count in hunks if count)

    def _all_lines(self, path: str) -> Lines:
        return span(1, (self.root / path).read_bytes().count(b"\n") + 1)

    def _list(self, *options: str) -> list[str]:
        return _split(self._repo.git.ls_files("-z", *options))

    def _hash(self, paths: Iterable[str]) -> list[str]:
        with tempfile.TemporaryFile() as listing:
            listing.writelines(b"./" + os.fsencode(path) + b"\n" for path in paths)
            listing.seek(0)
            hashes: str = self._repo.git.hash_object("--stdin-paths", istream=listing)
        return hashes.split()


def _entry(path: str, mode: str, digest: str) -> tuple[str, str]:
    if mode in (_LINK, _SUBMODULE):
        return path + "/", digest  # it may stand for a whole folder
    return path, digest + "+x" * (mode == _EXECUTABLE and not path.endswith(".py"))


def _split(listing: str) -> list[str]:
    return listing.split("\0")[:-1]


def _blob_hash(text: str) -> str:
    content = os.fsencode(text)
    return sha1(b"blob %d\0%s" % (len(content), content), usedforsecurity=False).hexdigest()


def _said(error: git.GitCommandError) -> str:
    return str(error.stderr).strip().removeprefix("stderr: ").strip("'")

"""The environment variables of the processes that FastCI starts in the project."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

INJECTED_PATH = Path(__file__).resolve().parent.parent / "injected"
_REPLAY_PATH = INJECTED_PATH.parent / "replay" / "injected"
USERS_TREE = "FASTCI_USERS_TREE"  # set where the installed project is of another work tree

# Tokens, and the files through which a test could steer the later steps that hold them.
_WITHHELD = {
    "ACTIONS_ID_TOKEN_REQUEST_TOKEN",
    "ACTIONS_RUNTIME_TOKEN",
    "GH_TOKEN",
    "GITHUB_ENV",
    "GITHUB_OUTPUT",
    "GITHUB_PATH",
    "GITHUB_STATE",
    "GITHUB_STEP_SUMMARY",
    "GITHUB_TOKEN",
}


def project_environment() -> dict[str, str]:
    withheld = _WITHHELD.union(git_locations())
    return {
        name: value
        for name, value in os.environ.items()
        if name not in withheld and not name.startswith("FASTCI_")
    }


def git_locations() -> set[str]:
    """Git sets these variables for a hook. A test that calls git would act on this repository."""
    given = {name for name in os.environ if name.startswith("GIT_")}
    return given and given & _local_to_git() - {"GIT_CONFIG", "GIT_CONFIG_COUNT"}  # a user's


@cache
def _local_to_git() -> set[str]:
    import git  # slow to import

    return set(git.Git().rev_parse("--local-env-vars").split())


def git_environment(folder: Path) -> dict[str, str]:
    """What FastCI's own git needs in order to read a workflow's checkout that another user owns.

    Git checks the owner only of a repository that it has to look for. `safe.directory` is no
    way out: before 2.38 git takes it only from files that the tests' git would read too.
    """
    workspace, folder = os.environ.get("GITHUB_WORKSPACE"), folder.resolve()
    if not workspace or "GIT_DIR" in os.environ:
        return {}
    for root in (folder, *folder.parents):
        if root.is_relative_to(Path(workspace).resolve()) and (root / ".git").exists():
            return {"GIT_DIR": str(root / ".git"), "GIT_WORK_TREE": str(root)}
    return {}


def injected(environment: Mapping[str, str], *more_folders: Path) -> dict[str, str]:
    """`environment`, changed so that every Python process under it loads FastCI's parts."""
    if USERS_TREE in os.environ:
        environment = {**environment, USERS_TREE: os.environ[USERS_TREE]}
        more_folders += (_REPLAY_PATH,)
    own = os.pathsep.join(map(str, (INJECTED_PATH, *more_folders)))
    path = os.pathsep.join(filter(None, (own, environment.get("PYTHONPATH"))))
    return {**environment, "FASTCI_PATH": own, "PYTHONPATH": path}

"""Changes outside git's view: installed packages, environment variables and ignored files."""

import re
from collections import Counter
from fnmatch import fnmatchcase

from fastci_action.evidence.model import Actor, Evidence, package_path
from fastci_action.select.flow import Flow
from fastci_action.select.model import PACKAGE, VARIABLE, Cause, Reason

# By the interpreter, pytest or compiled code, as a process starts.
READ_UNSEEN = re.compile(
    r"PYTHON(DEVMODE|HASHSEED|INTMAXSTRDIGITS|IOENCODING|OPTIMIZE|PATH|SAFEPATH|UTF8|WARNINGS)"
    r"|PYTEST_(ADDOPTS|DISABLE_PLUGIN_AUTOLOAD|PLUGINS)|TZ|LANG|LC_(ALL|CTYPE|COLLATE|NUMERIC|TIME)"
    r"|LD_(LIBRARY_PATH|PRELOAD)|(?!CUDA_VISIBLE_DEVICES)"
    r"(ATEN|CUBLAS|CUDA|CUDNN|DNNL|GLOO|KMP|MKL|NCCL|OMP|ONEDNN|OPENBLAS|PYTORCH|TORCH|XLA)_\w+"
)
# These tell which run, machine or terminal it is, and differ though nothing has changed.
INCIDENTAL = re.compile(
    r"(ACTIONS|BUILD|BUILDKITE|CI|CIRCLE|CONDA|GIT|GITHUB|INPUT|JOB|RUNNER|SLURM|SSH|XDG)_\w+"
    r"|COLORTERM|COLUMNS|DISPLAY|HOME|HOSTNAME|LINES|LOGNAME|OLDPWD|PATH|PRE_COMMIT\w*|PWD|SHELL"
    r"|PS[1-4]|SHLVL|TEMP|TERM\w*|TMP|TMPDIR|USER|VIRTUAL_ENV\w*|_|\w+_VISIBLE_DEVICES"
)
_NEARLY_ALL, _FEWEST_VARIABLES = 0.8, 10


def follow_package(flow: Flow, evidence: Evidence, package: str, modules: tuple[str, ...]) -> None:
    """`modules` are its top-level ones, with "*" if it acts without being imported."""
    cause = Cause(package, package)
    paths = [package_path(module) for module in modules]
    if "*" in modules or evidence.snapshot.resident.intersection(paths):
        text = f"the package {package} was installed, removed or replaced"
        flow.impact.add_everything(Reason("depends", text, cause))
    for use in (use for path in paths for use in evidence.uses[path]):
        flow.reach(use.actor, Reason("depends", f"starts a process that imports {package}", cause))
    for test, recording in evidence.tests.items():
        if recording.programs:
            text = f"starts {recording.programs[0]}, which may use {package}"
            flow.impact.add(test, Reason("unsure", text, cause))


def follow_variable(flow: Flow, evidence: Evidence, name: str, is_certain: bool) -> None:
    """As it was when the run began."""
    cause, key = Cause(f"${name}", f"${name}"), VARIABLE + name
    is_incidental = bool(INCIDENTAL.fullmatch(name))
    hows = {"opened"} if is_incidental else {"opened", "probed"}
    uses = [use for use in evidence.uses[key] if use.how in hows]
    if is_incidental or not is_certain:
        copying = _only_copying(evidence, key)
        uses = [use for use in uses if use.how != "opened" or use.actor not in copying]
    flow.variable_changed(name, uses)
    if is_incidental:
        return
    if any(fnmatchcase(name.upper(), pattern) for pattern in evidence.snapshot.scanned):
        scan = f"{VARIABLE}*"
        flow.was_read(scan, evidence.uses[scan], Reason("unsure", f"may look for {cause}", cause))
    if is_certain:
        if READ_UNSEEN.fullmatch(name):
            flow.impact.add_everything(Reason("depends", f"{cause} can affect any test", cause))
        flow.reach_processes(key, Reason("depends", f"uses a library that keeps {cause}", cause))


def _only_copying(evidence: Evidence, key: str) -> set[Actor]:
    """In functions that read nearly every variable, as one does that puts them all back later."""
    if not (readers := {reader for _, reader in evidence.calls[key]}):
        return set()
    names = [name for name, value in evidence.snapshot.variables.items() if value]
    counts = Counter(reader for name in names for _, reader in evidence.calls[VARIABLE + name])
    least = max(_NEARLY_ALL * len(names), _FEWEST_VARIABLES)
    others = [reader for reader in readers if counts[reader] < least]
    ran = ((use, line) for path, line in others for use in evidence.uses[path] if use.how == "ran")
    reading = {use.actor for use, line in ran if not line or use.lines >> line & 1}
    actors = {use.actor for use in evidence.uses[key]}
    return {each for each in actors - reading if each.kind == "test" or not others}


def follow_input(flow: Flow, evidence: Evidence, path: str, is_certain: bool) -> None:
    """A file or folder whose earlier content is not known, or a package with no metadata."""
    if path.startswith(PACKAGE):
        name = path.removeprefix(PACKAGE)
        follow_package(flow, evidence, name, (name,))
        return
    cause = Cause(path, path)
    readers = [use for use in evidence.uses[path] if use.how not in ("loaded", "wrote")]
    flow.was_read(path, readers, Reason("depends", f"uses {path}", cause))
    if path.endswith(".py") and not path.startswith("/"):
        flow.module_added_or_removed(path)
    if is_certain and not path.endswith("version.py"):  # each build writes that anew
        flow.reach_processes(path, Reason("depends", f"loads {path}", cause))

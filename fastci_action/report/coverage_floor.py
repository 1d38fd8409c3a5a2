"""Applies the floor that pytest-cov would, which sees only the tests that run."""

from collections.abc import Callable, Mapping

import msgspec

from fastci_action.evidence.model import Evidence, How, PytestCov
from fastci_action.project.context import Project
from fastci_action.report.model import Floor
from fastci_action.source.diff import Diff
from fastci_action.source.lines import Lines, numbers_in


def floor_of(
    project: Project,
    options: PytestCov | None,
    lines_run: Callable[[list[str], How], Mapping[str, Lines]],
) -> Floor | None:
    """Reading the lines of every file takes time, so that is put off until there is a floor."""
    percent, counts_children = project.analyser.coverage_floor(options) if options else (0, False)
    if not options or not percent:
        return None
    paths = [path for path in project.files if path.endswith(".py")]
    lines = lines_run(paths, "ran" if counts_children else "ran-in-pytest")
    ran = {path: numbers_in(lines.get(path, 0)) for path in paths}
    setting = "fail_under" if options.fail_under is None else "--cov-fail-under"
    gaps = project.analyser.gaps(project.root, options, ran)
    return msgspec.convert({"percent": percent, "setting": setting, **gaps}, Floor)


def shortfall(*shards: Floor | None) -> list[str]:
    """An error, or none."""
    floors = [each for each in shards if each]
    if len(floors) < len(shards):
        return []
    from coverage.results import should_fail_under  # slow to import

    total = missed = 0
    for path in {path for each in floors for path in each.files}:
        seen = [each.files[path] for each in floors if path in each.files]
        total += seen[0][0]
        missed += len(set(seen[0][1]).intersection(*(gaps for _, gaps in seen)))
    percent, floor = 100 * (total - missed) / total if total else 100.0, floors[0]
    if not should_fail_under(percent, floor.percent, floor.precision):
        return []
    below = f"below the project's floor of {floor.percent:g}% ({floor.setting})"
    return [f"Coverage is {percent:.2f}%, {below}."]


def with_cpu_lines(
    lines: Mapping[str, Lines], evidence: Evidence | None, diffs: Mapping[str, Diff]
) -> dict[str, Lines]:
    """The floor may have been set on a machine with no GPU, where those lines are the ones run."""
    found = dict(lines)
    for path in lines if evidence else ():
        assert evidence
        for use in (use for use in evidence.uses[path] if use.how == "ran-on-cpu"):
            found[path] |= diffs[path].carry(use.lines) if path in diffs else use.lines
    return found

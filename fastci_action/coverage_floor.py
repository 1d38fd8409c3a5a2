"""Applies the floor that pytest-cov would, which sees only the tests that run."""

from collections.abc import Callable, Mapping

from fastci_action.evidence.model import Evidence, PytestCov
from fastci_action.project.context import Project
from fastci_action.source.diff import Diff
from fastci_action.source.lines import Lines, numbers_in


def below_floor(
    project: Project,
    options: PytestCov | None,
    lines_run: Callable[[list[str]], Mapping[str, Lines]],
) -> list[str]:
    """An error, or none. Reading the lines of every file takes time, so it is put off."""
    if not options or not (floor := project.analyser.coverage_floor(options)):
        return []
    paths = [path for path in project.files if path.endswith(".py")]
    lines = lines_run(paths)
    ran = {path: numbers_in(lines.get(path, 0)) for path in paths}
    total = project.analyser.shortfall(project.root, options, ran)
    if total is None:
        return []
    setting = "fail_under" if options.fail_under is None else "--cov-fail-under"
    return [f"Coverage is {total:.2f}%, below the project's floor of {floor:g}% ({setting})."]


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

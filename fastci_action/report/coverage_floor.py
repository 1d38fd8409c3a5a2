"""Applies the floor that pytest-cov would, which sees only the tests that run."""

from collections.abc import Collection, Mapping

from fastci_action.evidence.arcs import Arc, arcs_path, carried
from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.model import Actor, Evidence, How, PytestCov
from fastci_action.project.context import Project
from fastci_action.report.coverage_delta import lines_at_head
from fastci_action.report.model import Floor
from fastci_action.source.diff import Diff
from fastci_action.source.lines import numbers_in


def floor_of(
    project: Project,
    options: PytestCov | None,
    footprints: Footprints,
    evidence: Evidence | None,
    diffs: Mapping[str, Diff],
    superseded: Collection[Actor],
) -> Floor | None:
    """By `footprints`, and by the `evidence` of all actors that they have not `superseded`.

    The floor may have been set on a machine with no GPU, so what ran only there counts too.
    """
    if not options:
        return None
    paths = [path for path in project.files if path.endswith(".py")]
    how: How = "ran" if options.sees_children else "ran-in-pytest"
    lines = lines_at_head(evidence, diffs, paths, footprints, superseded, how)
    on_cpu = lines_at_head(evidence, diffs, paths, footprints, (), "ran-on-cpu")
    arcs: dict[str, set[Arc]] = {path: set() for path in paths}
    for footprint in footprints.of.values():
        for (path, _), taken in footprint.arcs.items():
            arcs.get(path, set()).update(taken)
    for path in paths if evidence and options.branch else ():
        assert evidence
        uses = evidence.uses[arcs_path(path)]
        kept = (use for use in uses if use.how == "branched-on-cpu" or use.actor not in superseded)
        arcs[path] |= carried({arc for use in kept for arc in use.contexts}, diffs.get(path))
    ran = {path: (numbers_in(lines[path] | on_cpu[path]), arcs[path]) for path in paths}
    files = project.analyser.gaps(project.root, options, ran)
    return Floor(options.floor, options.setting, options.precision, files)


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

"""Records without GPUs too the tests that may take other branches there."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from fastci_action.confirm.without_gpus import is_a_loss, labelled
from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.joining import joined
from fastci_action.evidence.model import Actor, Case
from fastci_action.execute.needs_gpu import found_no_gpu
from fastci_action.execute.options import RunOptions
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.results import Results
from fastci_action.execute.run import run_tests
from fastci_action.project.context import NAMES_GPUS
from fastci_action.source.lines import Lines, lines_of
from fastci_action.source.roles import is_test_code
from fastci_action.support.text import plural

# A line that may go another way without a GPU, although it runs either way.
_ASKS = re.compile(
    rb"is_available|device_count|^(?=.*\b(if|elif|or|and)\b).*(cuda|gpu)", re.IGNORECASE
)


@dataclass(frozen=True)
class WithoutGpus:
    passing: frozenset[str] = field(default_factory=frozenset)
    failing: frozenset[str] = field(default_factory=frozenset)  # for want of one


class _Source:
    """Its lines that have to do with GPUs, by path."""

    def __init__(self, sources: Mapping[str, bytes]) -> None:
        self.naming = cache(lambda path: _lines_matching(NAMES_GPUS, sources.get(path, b"")))
        self.asking = cache(lambda path: _lines_matching(_ASKS, sources.get(path, b"")))


def record_without_gpus(
    pool: WorkerPool,
    every_case: Sequence[Case],
    results: Results,
    options: RunOptions,
    sources: Mapping[str, bytes],
) -> tuple[Results, WithoutGpus]:
    """So that a change to a branch which is taken only there selects its tests."""
    if not pool.project.may_fall_back or results.errors:
        return results, WithoutGpus()
    earlier, source = options.recordings, _Source(sources)
    cases = list(_may_have_noticed(every_case, results, source))
    simulated = frozenset(test for test in results.passes if results.of[test].simulated)
    unaware = simulated - {case.id for case in cases}
    if not cases:
        return results, WithoutGpus(unaware)
    recordings = {case.id: results.of[case.id].recording(case) for case in cases}
    options = replace(options.for_retry(), simulated=False, is_shown=False, changed_tests=())
    with pool.progress.stage(f"Recording {plural(len(cases), 'test')} without GPUs too"):
        on_cpu = run_tests(pool, cases, replace(options, recordings=recordings))
    regressed = (t for t in on_cpu.failures if t in earlier and earlier[t].passes_on_cpu)
    broken = {test for test in regressed if is_a_loss(on_cpu.of[test], earlier)}
    failing = frozenset(t for t in on_cpu.failures if found_no_gpu(on_cpu.of[t].test.output))
    footprints = joined(results.footprints, _difference(results.footprints, on_cpu, source))
    results = results.updated({test: labelled(on_cpu.of[test]) for test in broken})
    found = WithoutGpus(unaware.union(on_cpu.passes, broken), failing - broken)
    return replace(results, footprints=footprints), found


def _lines_matching(pattern: re.Pattern[bytes], source: bytes) -> Lines:
    numbered = enumerate(source.splitlines(), 1)
    return lines_of(n for n, line in numbered if pattern.search(line.partition(b"#")[0]))


def _may_have_noticed(cases: Sequence[Case], results: Results, source: _Source) -> Iterator[Case]:
    """The simulated GPUs, of the tests that have just passed on them."""
    footprints = results.footprints.of
    modules = {
        actor.name
        for actor, each in footprints.items()
        if actor.kind in ("import", "session")
        and any(lines & source.asking(path) for path, lines in each.ran.items())
    }
    is_for_all = any(not is_test_code(path) or "test_" not in path for path in modules)
    for case in cases:
        result = results.of.get(case.id)
        if not result or result.outcome != "passed" or not result.simulated:
            continue
        actors = (each for each in (Actor("test", case.id), *result.test.fixtures))
        ran = (
            item for each in actors if each in footprints for item in footprints[each].ran.items()
        )
        has_asked = any(lines & (source.naming(path) | source.asking(path)) for path, lines in ran)
        if is_for_all or case.path in modules or result.activity.gpus or has_asked:
            yield case


def _difference(with_gpus: Footprints, on_cpu: Results, source: _Source) -> Footprints:
    """What only the run without GPUs did. It selects tests, and is no part of their coverage."""
    found, passed = Footprints(), set(on_cpu.passes)
    found.calls = on_cpu.footprints.calls
    for actor, other in on_cpu.footprints.of.items():
        if actor.kind == "test" and actor.name in on_cpu.of and actor.name not in passed:
            continue
        known, added = with_gpus.of[actor].lines, found.of[actor].lines
        for (path, how), arcs in other.arcs.items():
            own = with_gpus.of[actor].arcs.get((path, how), set())
            found.of[actor].arcs[path, "branched-on-cpu"] |= arcs - own
        for (path, how), lines in other.lines.items():
            if how != "ran-in-pytest" and (how != "ran" or actor.kind == "import"):
                added[path, how] |= lines
            differing = lines & (~known.get((path, how), 0) | source.asking(path))
            if how == "ran" and differing:
                added[path, "ran-on-cpu"] |= differing
                if actor.kind == "import":  # so that it can be found by the module
                    added[actor.name, "ran-on-cpu"] |= 1 << actor.line & ~1
    return found

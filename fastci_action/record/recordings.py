"""What the evidence says of each test, once a recording has run some of them."""

from collections.abc import Mapping
from zlib import crc32

from msgspec.structs import replace

from fastci_action.evidence.footprints import COMPILER, Footprints
from fastci_action.evidence.model import AS_SCRIPT, Actor, Calibration, Case, Recording
from fastci_action.execute.results import Result
from fastci_action.record.run import PENDING, RecordRun
from fastci_action.shared_state import files_written
from fastci_action.source.lines import lines_of


def recordings_after(
    run: RecordRun, results: Mapping[str, Result]
) -> tuple[dict[str, Recording], dict[str, Calibration]]:
    """With the calibrations that still hold."""
    evidence, tests, calibrations = run.analysis.evidence, {}, {}
    for case in run.cases:
        earlier = run.analysis.recordings.get(case.id) or Recording(case, None, 0)
        earlier = replace(earlier, case=case)
        if case.id in results:
            made = _recording(case, results[case.id], run.results.footprints)
            is_untried = made.outcome == "failed" and earlier.passes_on_cpu
            tests[case.id] = replace(
                made,
                passes_on_cpu=is_untried or case.id in run.without_gpus.passing,
                fails_on_cpu=case.id in run.without_gpus.failing,
            )
        elif run.starts_afresh or case.id in run.due:
            tests[case.id] = replace(earlier, blind_spot=PENDING)
        elif evidence:
            tests[case.id] = earlier
            if case.id in evidence.calibrations:
                calibrations[case.id] = evidence.calibrations[case.id]
    return tests, calibrations


def _route(case: Case, result: Result, footprints: Footprints) -> int:
    footprint = footprints.of.get(Actor("test", case.id))
    ran = footprint.ran if footprint else {}
    ran[case.path] = ran.get(case.path, 0) & ~lines_of(result.test.delegating)
    return crc32(ascii(sorted((path, hex(lines)) for path, lines in ran.items())).encode())


def _recording(case: Case, result: Result, footprints: Footprints) -> Recording:
    actors = [Actor("test", case.id), *result.test.fixtures]
    parts = [footprints.of[actor] for actor in actors if actor in footprints.of]
    shared = [actor for actor in result.test.fixtures if actor in footprints.of]
    blind_spots = [*(each.blind_spot for each in parts), footprints.blind_spot_for_all]
    gpus = {process: count for each in parts for process, count in each.real_gpus.items()}
    processes = max((each.children for each in parts), default=0)
    has_port = max(len(gpus), processes) > 1 or any(each.names_a_port for each in parts)
    return replace(
        result.recording(case),
        processes=max(processes, result.activity.gpus) if processes else 0,
        leftovers=result.test.leftovers + files_written(footprints.of.get(actors[0])),
        writes_shared=any(each.writes_shared for each in parts),
        costly_fixture=next(iter(result.test.costly_fixtures), ""),
        route=_route(case, result, footprints),
        real_gpus=max([len(gpus), *gpus.values()]),
        may_fix_a_port=has_port and not any(each.asks_for_free_port for each in parts),
        shared=(*shared, *[COMPILER] * any(each.calls_compiled_code for each in parts)),
        blind_spot=next(filter(None, blind_spots), ""),
        scripts=tuple(
            sorted({p for each in parts for p, ran in each.ran.items() if ran & AS_SCRIPT})
        ),
        runs_unknown_code=any(each.runs_unknown_code for each in parts),
        programs=tuple(sorted({program for each in parts for program in each.programs})),
    )

"""Shares a machine's cores, or its real GPUs, among pytest processes that run in parallel."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from threading import Event

from fastci_action.evidence.model import Case, Recording


@dataclass(frozen=True)
class Job:
    cases: tuple[Case, ...]
    width: int  # in cores or GPUs
    claims: frozenset[str]  # what it cannot share: its files, which may share folders, and a port


def pack(
    cases: Sequence[Case],
    recordings: Mapping[str, Recording],
    slots: int,
    width_of: Callable[[Recording], int],
    startup: float,
) -> list[Job]:
    """Jobs for the tests that gain by it. The jobs, and their tests, keep the order of `cases`."""
    kinds: dict[tuple[int, bool], dict[str, list[Case]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        known = recordings.get(case.id)
        if known and known.outcome == "passed" and not known.writes_shared:
            kind = max(width_of(known), 1), known.may_fix_a_port
            if kind[0] < slots:
                kinds[kind][known.costly_fixture or case.path].append(case)

    def seconds(tests: Sequence[Case]) -> float:
        return sum(recordings[case.id].seconds for case in tests)

    place, jobs = {case.id: number for number, case in enumerate(cases)}, []
    for (width, fixes_port), groups in kinds.items():
        worthwhile = int(sum(map(seconds, groups.values())) / startup)
        count = 1 if fixes_port else min(slots // width, len(groups), worthwhile)
        shares: list[list[Case]] = [[] for _ in range(count)]
        for group in sorted(groups.values(), key=seconds, reverse=True) if count else ():
            min(shares, key=seconds).extend(group)
        for share in filter(None, shares):
            claims = {case.path for case in share} | ({"<port>"} if fixes_port else set())
            share.sort(key=lambda case: place[case.id])
            jobs.append(Job(tuple(share), width, frozenset(claims)))
    # The tests that are left need a start of their own, and so does each job that has to wait.
    lengths = [seconds(job.cases) for job in jobs]
    area = sum(job.width * (length + startup) for job, length in zip(jobs, lengths, strict=True))
    together = max(area / slots, max(lengths, default=0) + startup)
    if len(jobs) < 2 or together >= sum(lengths):
        return []
    return sorted(jobs, key=lambda job: place[job.cases[0].id])


def run_jobs(
    jobs: Sequence[Job], slots: Sequence[str], run: Callable[[Job, list[str], Event], None]
) -> None:
    """Starts each job as soon as it fits. `run` must end soon after its event is set."""
    from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

    waiting, free, stop = list(jobs), list(slots), Event()
    running: dict[Future[None], tuple[Job, list[str]]] = {}
    with ThreadPoolExecutor(len(slots)) as threads:
        try:
            while running or (waiting and not stop.is_set()):
                for job in list(waiting):
                    clashes = any(job.claims & other.claims for other, _ in running.values())
                    if job.width <= len(free) and not clashes and not stop.is_set():
                        own, free = free[: job.width], free[job.width :]
                        running[threads.submit(run, job, own, stop)] = job, own
                        waiting.remove(job)
                for ended in wait(running, return_when=FIRST_COMPLETED).done:
                    free += running.pop(ended)[1]
                    ended.result()
        finally:
            stop.set()

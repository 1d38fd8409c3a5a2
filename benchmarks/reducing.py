"""Times each test that `fastci record` calibrated, at full size and then as a pull request runs it.

python benchmarks/reducing.py [PYTEST_ARGS]      # where they were recorded with --cluster off
"""

import sys

from fastci_action.execute.options import RunOptions
from fastci_action.execute.pool import WorkerPool
from fastci_action.execute.progress import Progress
from fastci_action.execute.run import run_tests
from fastci_action.project.context import Project
from fastci_action.project.settings import Settings


def main() -> None:
    with Project(Settings(cluster="off", pytest_args=tuple(sys.argv[1:]))) as project:
        evidence = project.store.evidence()
        smaller = {t: each.workload for t, each in evidence.calibrations.items() if each.workload}
        cases = [each.case for test, each in evidence.tests.items() if test in smaller]
        options = RunOptions(evidence.tests, is_shown=False)
        with WorkerPool(project, Progress()) as pool:
            full, reduced = (run_tests(pool, cases, options, each) for each in ({}, smaller))
    for case in cases:
        before, after = (each.of[case.id].test for each in (full, reduced))
        print(
            f"{case.id}: {after.outcome}, {before.seconds:.1f} s to {after.seconds:.1f} s, "
            f"{before.seconds / after.seconds:.1f} times as fast, {smaller[case.id]}"
        )


if __name__ == "__main__":
    main()

"""Times each test that `fastci record` calibrated, at full size and then as a pull request runs it.

python benchmarks/shrinking.py [PYTEST_ARGS]      # where they were recorded with --cluster off
"""

import sys

from fastci_action.execute.progress import Silent
from fastci_action.execute.runner import Runner
from fastci_action.project.context import Project
from fastci_action.project.settings import Settings


def main() -> None:
    with Project(Settings(cluster="off", pytest_args=tuple(sys.argv[1:]))) as project:
        evidence = project.store.evidence()
        smaller = {test: each.workload for test, each in evidence.calibrations.items()}
        cases = [each.case for test, each in evidence.tests.items() if test in smaller]
        full, shrunk = Runner(project, Silent()), Runner(project, Silent())
        for runner, workloads in (full, {}), (shrunk, smaller):
            runner.recordings = evidence.tests
            runner.run(cases, workloads)
    for case in cases:
        before, after = (each.results[case.id].test for each in (full, shrunk))
        print(
            f"{case.id}: {after.outcome}, {before.seconds:.1f} s to {after.seconds:.1f} s, "
            f"{before.seconds / after.seconds:.1f} times as fast, {smaller[case.id]}"
        )


if __name__ == "__main__":
    main()

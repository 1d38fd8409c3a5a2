"""From a plan to a report: execute, make good the bets that did not hold, and measure coverage."""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from fastci_action.change.revision import countables, to_recount
from fastci_action.confirm import without_gpus
from fastci_action.confirm.pruned import to_recall
from fastci_action.confirm.retry import Finding, confirm
from fastci_action.errors import UserError
from fastci_action.evidence.model import Actor, History
from fastci_action.execute.parallel import run_side_by_side
from fastci_action.execute.progress import Progress
from fastci_action.execute.runner import Runner
from fastci_action.plan import Plan, make_plan, reductions
from fastci_action.project.context import Project
from fastci_action.reduce import gave_the_same
from fastci_action.report import coverage_delta, coverage_floor
from fastci_action.report.build import Ending, build_report
from fastci_action.report.model import Coverage, Floor, Report
from fastci_action.report.shadow import compared, of_everything
from fastci_action.select import Reason
from fastci_action.shards.model import Shard, Share
from fastci_action.source.countable import Countable

_IN_PASSING = Reason("unsure", "it ran before a failure that was being confirmed")
_GPU_COUNT = re.compile(r"device_count|world_size|gpus|visible_devices|nproc", re.IGNORECASE)


def run_change(
    project: Project,
    base: str,
    progress: Progress,
    shard: Shard | Share | None = None,
    shadow: bool = False,
) -> Report:
    settings, runner = project.settings, Runner(project, progress)
    runner.fail_fast = settings.fail_fast
    if settings.budget is not None:
        runner.deadline = time.monotonic() + settings.budget
    run = _Run(project, make_plan(project, base, runner, progress, shard, shadow), runner, progress)
    run.execute("Running the selected tests", run.plan.to_run)
    runner.dismiss()

    counted = countables(project, run.plan.evidence, to_recount(project, run.plan.evidence))
    run.repeat_without_gpus()
    coverage = _coverage(run.plan, runner, counted)
    if not runner.must_stop and (recalled := to_recall(run.plan, runner, coverage, run.tolerated)):
        kept = {t: each for t, each in run.plan.stand_ins.items() if t not in recalled}
        run.plan = replace(run.plan, stand_ins=kept)
        run.execute("Running pruned tests, for what is left uncovered", recalled)
        run.repeat_without_gpus()
        coverage = _coverage(run.plan, runner, counted)
    if run.follow_state():
        coverage = _coverage(run.plan, runner, counted)
    if not (run.has_failed or run.unreached or run.plan.over_budget):
        floor = _floor(project, run.plan, runner)
        if shard:
            coverage = structs.replace(coverage, floor=floor)
        else:
            runner.errors += coverage_floor.shortfall(floor)

    escaped: set[str] = set()
    if runner.failures and not (settings.prune or settings.reduce):  # as in a merge queue
        escaped = reductions.escapes(run.plan.bets, runner)
    ending = Ending(runner, run.findings, run.tolerated, escaped, run.unreached)
    if not shadow:
        run.remember(escaped)
        return build_report(run.plan, coverage, ending)

    alone = build_report(run.plan, coverage, ending)
    run.execute_the_rest()
    run.remember(escaped)
    whole = build_report(run.plan, _coverage(run.plan, runner, counted), ending)
    return compared(alone, whole)


class _Run:
    def __init__(self, project: Project, plan: Plan, runner: Runner, progress: Progress) -> None:
        self.plan = plan
        self.findings: dict[str, Finding] = {}
        self.tolerated: set[str] = set()
        self.unreached: set[str] = set()  # for want of time, or after a failure
        self._project, self._runner, self._progress = project, runner, progress
        self._miscalibrated: set[str] = set()
        self._compared: set[str] = set()  # with the base's values
        self._repeated: set[str] = set()  # without GPUs
        runner.tolerated = self.tolerated

    @property
    def has_failed(self) -> bool:
        return bool(self._runner.errors or set(self._runner.failures) - self.tolerated)

    @property
    def _has_new_failure(self) -> bool:
        old = {test for test, each in self.findings.items() if each.blame == "base"}
        return bool(self._runner.errors or set(self._runner.failures) - self.tolerated - old)

    def execute(self, title: str, tests: set[str]) -> None:
        """Goes on after stopping for a failure that did not stand."""
        runner = self._runner
        while tests and not runner.must_stop:
            with self._progress.stage(title, len(tests)):
                self._run(tests)
            # pytest also stops for a failure that the simulation then took the blame for.
            had_stopped = runner.must_stop or (runner.fail_fast and tests & runner.results.keys())
            self._confirm_at_full_size()
            self._confirm()
            tests = tests - runner.results.keys()
            if not had_stopped:
                return
        self.unreached |= tests

    def follow_state(self) -> bool:
        """Runs the tests that follow one which now leaves other state. True if there were any."""
        runner, has_run = self._runner, False
        while not self._has_new_failure and (
            more := self.plan.sharing.follow_up(runner, self.plan.reasons, self.plan.workloads)
        ):
            self.plan, has_run = self.plan.with_more(more), True
            for test in more:
                runner.results.pop(test, None)
                self.findings.pop(test, None)
            self.tolerated -= more.keys()
            self.execute("Running the tests that share state with those", set(more))
            self._own_up_for_other_shards()
        return has_run

    def _own_up_for_other_shards(self) -> None:
        """The shard that has such a test does not know to run it."""
        for test in set(self._runner.failures) - self.tolerated:
            if not self.plan.owns(test):
                output = self._runner.results[test].test.output
                self._runner.errors.append(f"{test} fails after this shard's tests.\n{output}")

    def repeat_without_gpus(self) -> None:
        plan, runner = self.plan, self._runner
        passed = {t for t, e in runner.results.items() if e.outcome == "passed" and e.simulated}
        new = passed - plan.recordings.keys() if runner.may_fall_back else set()
        unrun = without_gpus.not_run(plan.survey.diffs, runner.footprints) if new else {}
        known = ((t, plan.recordings[t]) for t in passed if t in plan.recordings)
        gpu_free = (test for test, each in known if each.passes_on_cpu and not each.gpus)
        moved = {test for test in gpu_free if runner.results[test].activity.gpus}
        tests = ((passed & plan.on_cpu) | moved | (new if unrun else set())) - self._repeated
        if not tests or runner.has_failed_fast:
            return
        self._repeated |= tests
        on_cpu = runner.apart()
        on_cpu.mode = False
        if plan.survey.impact.imports_at_risk and runner.also_collected is not None:
            files = (each.case.path for each in plan.recordings.values() if each.passes_on_cpu)
            on_cpu.also_collected = {*runner.also_collected, *files}
        with self._progress.stage("Running tests without GPUs too", len(tests)):
            on_cpu.run(plan.in_order(tests), {})
        runner.errors += on_cpu.errors
        for test in on_cpu.failures:
            failure, footprint = on_cpu.results[test], runner.footprints.of[Actor("test", test)]
            if (
                without_gpus.is_owed_to(unrun, failure, footprint)
                if test in new
                else without_gpus.is_a_loss(failure, plan.recordings)
            ):
                runner.results[test] = without_gpus.told(failure)
        self._confirm()

    def execute_the_rest(self) -> None:
        """All that was spared, at full size. pytest is asked which tests there are."""
        plan, runner = self.plan, self._runner
        runner.deadline, runner.fail_fast = math.inf, False
        self.unreached.clear()
        if not runner.cases:
            with self._progress.stage("Collecting tests"):
                runner.collect(expect_cpu_only=True)
        for test in plan.workloads.keys() & runner.results.keys():
            if runner.results[test].outcome == "passed":
                del runner.results[test]
        self.plan = of_everything(plan, runner.cases, done=runner.results)
        self.execute("Running the other tests", self.plan.to_run - runner.results.keys())
        runner.dismiss()
        runner.errors[:] = dict.fromkeys(runner.errors)

    def _run(self, tests: set[str]) -> None:
        plan, runner = self.plan, self._runner
        cases = plan.in_order(tests)
        if plan.evidence and not _counts_gpus(plan):
            bound = {case.path for case in cases if case.id in plan.order_bound}
            free = [case for case in cases if case.path not in bound]
            run_side_by_side(self._project, runner, plan.evidence, free, plan.workloads)
        if not runner.must_stop:
            runner.run([case for case in cases if case.id not in runner.results], plan.workloads)

    def _confirm_at_full_size(self) -> None:
        """A diagnosis stands. Any other failure may be owed to the reduced size, as may a pass."""
        plan, results = self.plan, self._runner.results
        shrunk = plan.workloads.keys() & results.keys()
        failed = {
            t for t in shrunk if results[t].outcome != "passed" and not results[t].has_cluster_fault
        }
        passed = (test for test in shrunk - self._compared if results[test].outcome == "passed")
        doubted = failed.union(test for test in passed if not self._gave_the_same(test))
        self._compared |= shrunk
        if doubted:
            full = self._runner.apart()
            earlier = plan.sharing.predecessors({test: plan.reasons[test] for test in doubted})
            tests = doubted.union(earlier.keys() & plan.reasons.keys())
            with self._progress.stage("Running at full size after all", len(tests)):
                full.run(plan.in_order(tests), {})
            results |= full.results
            self._miscalibrated |= {
                t for t, each in full.results.items() if each.outcome == "passed" and t in failed
            }
            kept = {t: each for t, each in plan.workloads.items() if t not in full.results}
            self.plan = replace(plan, workloads=kept)

    def _gave_the_same(self, test: str) -> bool:
        assert self.plan.evidence
        values = self._runner.footprints.of[Actor("test", test)].values
        return gave_the_same(self.plan.evidence.calibrations[test], values, self.plan.reasons[test])

    def _confirm(self) -> None:
        """Until one stands: the run fails then, whatever the others are."""
        settings, runner = self._project.settings, self._runner
        cases = self.plan.cases
        while failures := [
            t for t in runner.failures if t not in self.findings and t in self.plan.reasons
        ]:
            found = confirm(failures, cases, runner, self._progress, retries=settings.confirm)
            # Predecessors that ran only for that have no result, so they vouch for no line.
            for test in {case.id for case in cases} - runner.results.keys():
                runner.footprints.of.pop(Actor("test", test), None)
            self.findings |= found
            if more := found.keys() - self.plan.to_run:
                self.plan = self.plan.with_more(dict.fromkeys(more, _IN_PASSING))
                self._own_up_for_other_shards()
            self.tolerated |= {
                t for t, each in found.items() if each.blame in settings.allow_failures
            }
            if not found or (self.findings.keys() - self.tolerated).intersection(runner.failures):
                return

    def remember(self, escaped: set[str]) -> None:
        runs = {}
        for test, result in self._runner.results.items():
            finding = self.findings.get(test)
            is_flaky = bool(finding and finding.blame == "flaky")
            failed = result.outcome == "failed" and not is_flaky
            after = finding.after if finding else None
            runs[test] = History(int(failed), int(is_flaky), int(test in escaped), after)
        if self.plan.evidence and runs:
            try:
                self._project.store.add_history(runs)
                self._project.store.set_calibrations(dict.fromkeys(self._miscalibrated))
            except (UserError, OSError) as error:  # the verdict does not depend on it
                self.plan.notes.append(f"The failure history was not updated: {error}")


def _counts_gpus(plan: Plan) -> bool:
    """Then a test may use more of them than it did on the base."""
    edits = (edit for diff in plan.survey.diffs.values() for edit in diff.edits)
    statements = (statement for edit in edits for statement in edit.new_statements)
    return any(_GPU_COUNT.search(" ".join(each.names + each.attributes)) for each in statements)


def _floor(project: Project, plan: Plan, runner: Runner) -> Floor | None:
    recorded = plan.evidence.snapshot.pytest_cov if plan.evidence else None
    has_started = runner.attempts or runner.cases
    if plan.evidence and not recorded and not plan.survey.impact.everything:
        return None  # an earlier format did not keep the lines that count
    options = runner.pytest_cov if has_started else recorded
    carried = plan.evidence, plan.survey.diffs, _superseded(plan, runner)
    return coverage_floor.floor_of(project, options, runner.footprints, *carried)


def _superseded(plan: Plan, runner: Runner) -> set[Actor]:
    evidence, found = plan.evidence, plan.survey
    elsewhere = (test for test in plan.reasons if not plan.owns(test))  # their shards count them
    superseded = found.superseded_by({*runner.results, *elsewhere}, plan.cases)
    if evidence:
        for path in found.impact.imports_at_risk:
            if Actor("import", path) in runner.footprints.of:
                superseded |= {
                    use.actor for use in evidence.uses[path] if use.actor[:2] == ("import", path)
                }
    return superseded


def _coverage(plan: Plan, runner: Runner, counted: Mapping[str, Countable]) -> Coverage:
    base = plan.evidence.snapshot.coverage if plan.evidence else {}
    recounted = [
        path for path in counted if path not in base or base[path].countable != counted[path]
    ]
    paths, superseded = [*recounted, *plan.change.lines], _superseded(plan, runner)
    executed = coverage_delta.lines_at_head(
        plan.evidence, plan.survey.diffs, paths, runner.footprints, superseded
    )
    return coverage_delta.coverage_delta(base, counted, executed, plan.change.lines)

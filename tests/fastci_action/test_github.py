"""What the Action's steps do, within this process, and `fastci comment`."""

import json
import re
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from fastci_action.action import commenting, poster, prepare, testing
from fastci_action.action.suite import current_thread
from fastci_action.cli import exit_status
from fastci_action.publish import comments
from fastci_action.publish.origin import Origin
from fastci_action.publish.thread import Thread
from fastci_action.publish.trial_merge import at_head
from fastci_action.report.files import write_json
from fastci_action.report.model import Entry, Reached, Report

pytestmark = pytest.mark.usefixtures("started_once")

ON_MAIN = {"repository": {"default_branch": "main"}}
PASSED = Report(verdict="passed", base="", head="a" * 40, tests=())


@pytest.fixture
def action(checkout, api, forked_python, tmp_path, monkeypatch, capfd):
    """Runs the steps for an event. Returns the status, the outputs and the log."""
    # No test here needs a failure retried, or a smaller workload.
    checkout.write({"pyproject.toml": "[tool.fastci]\nconfirm = false\nreduce = false\n"})
    handlers = {each: signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGHUP)}
    monkeypatch.setattr(poster, "send", lambda _, text: comments.post(current_thread(), text))

    def run(event, payload, ref="refs/heads/main", cwd=checkout.root, **inputs):
        inputs.setdefault("python", forked_python)
        (tmp_path / "event.json").write_text(json.dumps(payload))
        (tmp_path / "outputs").write_text("")
        runner = {
            "GITHUB_EVENT_NAME": event,
            "GITHUB_EVENT_PATH": tmp_path / "event.json",
            "GITHUB_OUTPUT": tmp_path / "outputs",
            "GITHUB_STEP_SUMMARY": tmp_path / "summary.md",
            "GITHUB_REF": ref,
            "GITHUB_SERVER_URL": "https://github.invalid",
            "GITHUB_WORKSPACE": cwd,
            "RUNNER_TEMP": tmp_path,
        }
        outputs, status = {}, 0
        capfd.readouterr()
        for step in (prepare.prepare, testing.test, commenting.comment):
            if step is testing.test and status:
                continue
            given = {f"FASTCI_INPUT_{n.upper()}": v for n, v in {**inputs, **outputs}.items()}
            with monkeypatch.context() as patch:
                patch.chdir(cwd)
                patch.setattr(sys, "stderr", sys.stdout)
                for name, value in {**runner, **given}.items():
                    patch.setenv(name, str(value))
                if step is not commenting.comment or ("report" in outputs and current_thread()):
                    status = max(status, exit_status(step))
            written = (tmp_path / "outputs").read_text()
            outputs = {n: v for n, _, v in re.findall(r"(?s)(\w+)<<(\w+)\n(.*?)\n\2", written)}
            if step is prepare.prepare and "download" in outputs:
                for artifact in (tmp_path / "artifacts").glob(outputs["download"]):
                    shutil.copytree(artifact, outputs["inbox"], dirs_exist_ok=True)
        if "upload" in outputs:
            shutil.rmtree(artifact := tmp_path / "artifacts" / outputs["upload"], True)
            shutil.copytree(outputs["outbox"], artifact)
        return status, outputs, capfd.readouterr().out

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


def pull_request(api, base, head):
    api.head = head
    return {**ON_MAIN, "pull_request": {"number": 7, "base": {"sha": base}, "head": {"sha": head}}}


def test_a_push_records_and_a_shallow_pull_request_keeps_one_comment(
    checkout, arithmetic, api, action, tmp_path
):
    base = checkout.commit(arithmetic)
    status, outputs, log = action("push", ON_MAIN)
    assert (status, api.comments) == (0, []), log
    assert outputs["recorded"].startswith(f"{outputs['key']}-{base}-")

    checkout.git("switch", "--create", "topic")
    checkout.edit("lib/ops.py", "* 2", "* 3")
    head = checkout.commit()
    checkout.git("switch", "--create", "merge", "main")
    checkout.git("merge", "--no-ff", "--no-edit", "topic")
    checkout.git("clone", "--depth=1", checkout.root.as_uri(), clone := tmp_path / "clone")
    api.add_comment(Thread(Origin(7), "").body("FastCI passed"))
    event = "pull_request", pull_request(api, base, head), "refs/pull/7/merge"
    status, outputs, log = action(*event, clone)
    assert (status, outputs["verdict"], "recorded" in outputs) == (1, "failed", False), log
    (comment,) = api.comments
    assert "FastCI failed: 1 failed, 1 unaffected" in comment["body"]
    assert "patch 100%" in comment["body"]
    assert "FastCI failed" in (tmp_path / "summary.md").read_text()


def test_output_of_tests_is_no_workflow_command(checkout, action):
    checkout.commit({"test_m.py": "def test_m(): assert False, '\\n::error::forged'"})
    status, _, log = action("schedule", {})
    token = re.search(r"^::stop-commands::(\w+)$", log, re.MULTILINE)
    assert status == 1
    assert (
        token.end() < log.index("forged") <= log.rindex("forged") < log.index(f"\n::{token[1]}::")
    )


def test_a_forks_refused_comment_leaves_the_verdict(checkout, api, action):
    write_json(checkout.root / "r.json", PASSED)
    api.fail("POST", 403)
    status, _, log = action("pull_request", pull_request(api, "", "1"), reports="r.json")
    assert (status, api.comments) == (0, [])
    assert "::warning title=FastCI::" in log
    assert "FastCI passed" in (checkout.root.parent / "summary.md").read_text()


def test_a_run_that_a_newer_push_overtook_posts_nothing(checkout, api, action):
    write_json(checkout.root / "r.json", PASSED)
    payload = pull_request(api, "", "1")
    api.head = "2"
    assert action("pull_request", payload, reports="r.json")[0] == 0
    assert set(api.methods) == {"GET"}


def test_bad_input_reaches_the_comment(checkout, api, action):
    head = checkout.commit({"a.py": ""})
    assert action("pull_request", pull_request(api, head, head))[0] == 2
    assert "finds no test" in api.comments[0]["body"]


def test_events_with_secrets_are_refused(checkout, action):
    for event in ("pull_request_target", "workflow_run"):
        status, outputs, log = action(event, ON_MAIN)
        assert (status, outputs) == (2, {})
        assert event in log


def test_suites_and_legs_stay_apart_or_join_in_one_figure(
    checkout, arithmetic, api, action, tmp_path
):
    base = checkout.commit(arithmetic)
    suites = [
        {"name": "unit", "matrix": json.dumps({"op": op}), "pytest_args": f"-k {op}"}
        for op in ("double", "negate")
    ]
    for suite in suites:
        assert action("push", ON_MAIN, **suite)[0] == 0
    checkout.git("switch", "--create", "topic")
    checkout.edit("lib/ops.py", "* 2", "+ x")
    checkout.edit("lib/ops.py", "-x", "0 - x")
    event = "pull_request", pull_request(api, base, checkout.commit())
    for suite in suites:
        status, outputs, log = action(*event, min_patch_coverage="80%", budget="10m", **suite)
        assert (status, outputs["passed"], outputs["patch_coverage"]) == (1, "1", "50"), log
        assert "::warning title=Not covered,file=lib/ops.py" in log
    assert "`unit, negate`" in api.comments[1]["body"]
    assert "Patch coverage is 50%" in api.comments[0]["body"]

    status, outputs, _ = action(*event, reports=f"{tmp_path}/fastci-*/report.json")
    assert (status, outputs["passed"], len(api.comments)) == (1, "2", 3)
    assert "base 100%, head 100% (+0), patch 100%" in api.comments[2]["body"]


def test_planned_shards_share_a_store_and_a_comment_with_their_own_leg(
    checkout, arithmetic, api, action, tmp_path
):
    def job(event, shard, leg="a", **inputs):
        matrix = {"shard": shard} if "/" in shard else {}
        return action(*event, shard=shard, matrix=json.dumps({**matrix, "leg": leg}), **inputs)

    base, push = checkout.commit(arithmetic), ("push", ON_MAIN)
    assert job(push, "plan")[1]["shards"] == '["1/2", "2/2"]'
    for shard in ("1/2", "2/2"):
        status, outputs, log = job(push, shard)
        assert (status, "recorded" in outputs) == (0, False), log
    key, store = outputs["key"], f"{outputs['folder']}/store"
    assert "no shard left a result" in job(push, "merge", leg="b")[2]
    status, outputs, log = job(push, "merge")
    assert (status, outputs["recorded"], outputs["store"]) == (0, f"{key}-{base}--", store), log

    shutil.rmtree(tmp_path / "artifacts")
    checkout.edit("lib/ops.py", "* 2", "+ x")
    event = "pull_request", pull_request(api, base, checkout.commit())
    assert job(event, "plan", shard_time="0s")[1]["shards"] == '["1/1"]'
    assert job(event, "1/2")[0] == 2
    assert (job(event, "merge")[0], len(api.comments)) == (1, 1)
    assert "Shard 2 of 2 left no result" in api.comments[0]["body"]
    assert "the split is into 1" in api.comments[0]["body"]
    assert job(event, "1/1")[0] == job(event, "merge")[0] == 0
    (comment,) = api.comments
    assert "FastCI passed: 1 passed, 1 unaffected in `a`" in comment["body"]


def test_a_suite_of_listed_tests_follows_its_list(checkout, arithmetic, api, action):
    base = checkout.commit(arithmetic)
    assert action("push", ON_MAIN, tests="tests/test_ops.py::test_double")[0] == 0
    event = "pull_request", pull_request(api, base, checkout.commit())
    action(*event, tests="tests/test_ops.py::test_double\ntests/test_ops.py::test_negate")
    assert "FastCI passed: 1 passed, 1 unaffected" in api.comments[0]["body"]
    assert "WARNING" not in api.comments[0]["body"]


def workflow_run(sha, repository="fork/r", event="pull_request"):
    head = {"head_sha": sha, "head_branch": "topic", "head_repository": {"full_name": repository}}
    return "workflow_run", {"workflow_run": {"event": event, **head}}


def test_a_forks_report_reaches_only_its_own_pull_request(checkout, api, action):
    api.head = "1" * 40
    write_json(checkout.root / "r.json", replace(PASSED, verdict="failed", name="forged"))
    for other in (["2" * 40], [api.head, "fork/other"], [api.head, "fork/r", "push"]):
        assert (action(*workflow_run(*other), reports="*.json")[0], api.comments) == (0, [])
    assert action(*workflow_run(api.head), reports="*.json")[0] == 0
    assert "FastCI failed" in api.comments[0]["body"]
    assert "forged" not in api.comments[0]["body"]

    assert action(*workflow_run(api.head), reports="r.json\nlost.json")[0] == 2
    (comment,) = api.comments
    assert "no report matches lost.json" in comment["body"]


@pytest.mark.parametrize(
    "name", ["budget", "gpus", "cluster", "comment", "min_patch_coverage", "shard", "shadow"]
)
def test_a_bad_input_is_named(checkout, action, name):
    checkout.commit({"a.py": ""})
    status, _, log = action("push", ON_MAIN, **{name: "101x"})
    assert status == 2
    assert f"the input {name.replace('_', '-')}" in log


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(comments, "time", SimpleNamespace(sleep=seconds.append, time=lambda: 1000))
    return seconds


@pytest.fixture
def post(checkout, waits):
    write_json(checkout.root / "r.json", PASSED)
    return lambda *options: checkout.fastci("comment", "r.json", *options, "--pull-request=7")


@pytest.mark.parametrize("prefix", ["", "/api/v3"])
def test_only_our_own_comment_is_updated_on_whatever_page(api, post, prefix, monkeypatch):
    api.url += prefix
    monkeypatch.setenv("GITHUB_API_URL", api.url)
    post()
    ours = api.comments.pop()["body"]
    for login in [None, *["someone"] * 120]:
        api.add_comment(ours, login)
    api.add_comment(ours + "old")
    api.fail("PATCH", 502)
    assert post().status == 0
    assert [comment["body"] for comment in api.comments] == [ours] * 122
    assert post("--name=nightly").status == 0
    assert len(api.comments) == 123


@pytest.mark.parametrize(
    ("status", "headers", "times", "expected", "said"),
    [
        (502, {}, 3, [0.5, 2, 8], "was posted"),
        (502, {}, 4, [0.5, 2, 8], "502"),
        (403, {"Retry-After": "7"}, 1, [7], "was posted"),
        (429, {}, 1, [60], "was posted"),
        (403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "1020"}, 1, [21], "was posted"),
        (403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "2999"}, 1, [], "in 2000 s"),
        (403, {"X-RateLimit-Remaining": "9"}, 1, [], "pull-requests: write"),
    ],
)
def test_a_refusal_is_waited_out_if_that_helps(
    api, post, waits, status, headers, times, expected, said
):
    api.fail("POST", status, headers, times)
    assert said in post().output
    assert (waits, len(api.comments)) == (expected, said == "was posted")


def test_one_comment_results_whatever_happens_meanwhile(api, post):
    api.meanwhile["POST"] = lambda sent: api.add_comment(sent["body"])
    api.fail("POST", 502)  # though the comment was made
    assert (post().status, api.methods.count("POST")) == (0, 1)
    (ours,) = [comment["body"] for comment in api.comments]

    api.comments[0]["body"] += "old"
    api.meanwhile["PATCH"] = lambda _: api.comments.clear()
    api.meanwhile["POST"] = lambda sent: api.add_comment(sent["body"] + "of another run")
    assert post().status == 0
    assert [comment["body"] for comment in api.comments] == [ours]


def test_a_real_gpu_settles_the_tests_that_needed_one(checkout, api, post):
    def suite(outcomes, **fields):
        tests = [Entry(id=id, decision="run", reason="", outcome=o) for id, o in outcomes.items()]
        return replace(PASSED, tests=tuple(tests), **fields)

    simulated = suite(dict.fromkeys("ab", "needs-gpu"), simulated_gpus=8)
    write_json(checkout.root / "r.json", simulated)
    write_json(checkout.root / "gpu.json", suite({"a": "failed", "b": "skipped"}, verdict="failed"))
    assert post("gpu.json", "./r.json").status == 0
    assert "failed: 1 failed, 1 skipped, 1 left for a real GPU" in api.comments[0]["body"]
    assert "`a` in `gpu` failed" in api.comments[0]["body"]

    write_json(checkout.root / "gpu.json", suite({}, head="b" * 40))
    assert "different commits" in post("gpu.json").output


def test_a_file_that_is_no_report_is_refused(checkout, api, post):
    (checkout.root / "r.json").write_text('{"verdict": "<b>", "base": "", "head": "", "tests": []}')
    ended = post()
    assert (ended.status, api.methods) == (2, [])
    assert "verdict" in ended.output


def test_a_token_of_another_author_still_keeps_one_comment(api, post):
    for _ in range(2):
        assert post("--author=someone").status == 0
    assert len(api.comments) == 1


def test_a_fault_in_fastci_takes_an_earlier_pass_off_show(checkout, api, action, monkeypatch):
    head = checkout.commit({"a.py": ""})
    monkeypatch.setenv("HF_TOKEN", secret := "s3cr3t" * 4)
    monkeypatch.setattr(testing, "_run", lambda _: {}[secret])
    status, outputs, log = action("pull_request", pull_request(api, head, head))
    assert (status, outputs["verdict"], "Traceback" in log) == (2, "failed", True)
    assert "KeyError" in api.comments[0]["body"]
    assert secret not in log + api.comments[0]["body"]


def test_a_failed_report_fails_on_the_default_branch_too(checkout, action):
    assert action("push", ON_MAIN, reports="*.json")[0] == 0  # a recording leaves none
    write_json(checkout.root / "r.json", replace(PASSED, verdict="failed"))
    assert action("push", ON_MAIN, reports="*.json")[0] == 1


def test_a_relayed_pass_fails_if_its_workflow_did(checkout, api, action):
    api.head = "1" * 40
    write_json(checkout.root / "r.json", PASSED)
    event, payload = workflow_run(api.head)
    payload["workflow_run"]["conclusion"] = "failure"
    assert action(event, payload, reports="*.json")[0] == 0
    assert "FastCI failed" in api.comments[0]["body"]
    assert "a suite may have left no report" in api.comments[0]["body"]


def test_a_threshold_is_not_met_by_coverage_that_is_unknown(checkout, arithmetic, api, action):
    event = "pull_request", pull_request(api, "0" * 40, checkout.commit(arithmetic))
    status, outputs, log = action(*event, min_patch_coverage="80")
    assert (status, outputs["passed"], "fetch-depth" in log) == (1, "2", True)  # it has no base
    assert "Nothing seems to be recording" in api.comments[0]["body"]
    assert "min-patch-coverage cannot be checked" in api.comments[0]["body"]
    for name in "ab":
        write_json(checkout.root / f"{name}.json", PASSED)  # with no lines to merge
    assert action(*event, reports="*.json")[0] == 0
    assert action(*event, reports="*.json", min_patch_coverage="80")[0] == 1


def test_an_event_that_only_names_the_default_branch_records_nothing(checkout, action, monkeypatch):
    checkout.commit({"a.py": ""})
    monkeypatch.setattr(testing, "report_on", lambda project, *_, **__: PASSED)
    status, outputs, log = action("issue_comment", ON_MAIN)
    assert (status, "report" in outputs, "recorded" in outputs) == (0, True, False), log


@pytest.mark.parametrize(
    ("results", "said"),
    [
        (["success", "skipped"], "FastCI passed"),
        (["success", "failure"], "A suite left no report"),
        (["success", "cancelled"], "A suite left no report"),
        (["success", "success"], "A suite left no report"),
        (["failure", "skipped"], "did not pass: cpu"),  # another leg of its matrix
    ],
)
def test_each_needed_job_must_have_left_a_report(checkout, api, action, results, said):
    write_json(checkout.root / "r.json", PASSED)
    needs = json.dumps({n: {"result": r} for n, r in zip(["cpu", "gpu"], results, strict=True)})
    status, _, log = action(
        "pull_request", pull_request(api, "", "1"), reports="*.json", needs=needs
    )
    assert (status, said in api.comments[0]["body"]) == (said != "FastCI passed", True), log
    is_well = set(results) <= {"success", "skipped"}
    assert (action("push", ON_MAIN, reports="none.json", needs=needs)[0] == 0) == is_well


def test_a_failure_to_prepare_reaches_the_comment(checkout, api, action):
    event = "pull_request", pull_request(api, "", checkout.commit({"a.py": ""}))
    status, outputs, _ = action(*event, python=".venv/bin/python")
    assert (status, outputs["verdict"]) == (2, "failed")
    assert "there is no interpreter" in api.comments[0]["body"]


def test_a_suite_that_is_killed_leaves_a_failed_report(
    checkout, api, action, monkeypatch, tmp_path
):
    event = "pull_request", pull_request(api, "", checkout.commit({"a.py": ""}))
    with monkeypatch.context() as patch:
        patch.setattr(testing, "test", lambda: 137)
        action(*event, name="killed")
    assert "cancelled or killed" in api.comments[0]["body"]
    assert action(*event, reports=f"{tmp_path}/fastci-*/report.json")[0] == 1


def test_the_nearest_ancestors_evidence_is_asked_for_first(checkout, api, action, monkeypatch):
    monkeypatch.setattr(testing, "test", lambda: 0)
    history = [checkout.commit({"a.py": str(number)}) for number in range(10)][::-1]
    checkout.git("switch", "--create", "topic", "main~3")
    event = "pull_request", pull_request(api, history[3], checkout.commit({"b.py": ""}))
    checkout.git("switch", "--create", "merge", "main")
    checkout.git("merge", "--no-edit", "topic")
    for name, expected in (("online", history[:8]), ("offline", history[:2])):
        checkout.git("clone", "--depth=2", checkout.root.as_uri(), f"../{name}")
        if name == "offline":
            checkout.git("-C", f"../{name}", "remote", "remove", "origin")
        outputs = action(*event, cwd=checkout.root.parent / name)[1]
        key = outputs["key"]
        assert outputs["restore_keys"].split() == [*(f"{key}-{c}-" for c in expected), f"{key}-"]


def test_annotations_and_links_have_the_lines_of_the_head(
    checkout, api, action, tmp_path, monkeypatch
):
    spacer = "A = 1\nB = 2\nC = 3\nD = 4\n"
    test = "from ops import half\ndef test_half(): half(1)\n"
    base = checkout.commit({"ops.py": spacer + "def half(x):\n    return x\n", "test_ops.py": test})
    checkout.git("switch", "--create", "topic")
    checkout.edit("ops.py", "    return x\n", "    x /= 0\n    return x / 2\n")
    head = checkout.commit()
    checkout.git("switch", "main")
    checkout.edit("ops.py", "A = 1\n", "import os\nimport re\nA = 1\n")
    checkout.commit()
    checkout.git("merge", "--no-edit", "topic")
    event = "pull_request", pull_request(api, base, head)

    def keeping_a_copy(report, head):  # as `fastci run` writes it
        write_json(tmp_path / "cli.json", report)
        return at_head(report, head)

    monkeypatch.setattr(testing, "at_head", keeping_a_copy)
    first = action(*event)
    merged = action(*event, reports=f"{first[1]['report']}\n{tmp_path}/cli.json")
    for _, outputs, log in (first, merged):
        assert re.search("^::error .*file=ops.py,line=6::", log, re.MULTILINE), log
        assert "::warning title=Not covered,file=ops.py,line=7,endLine=7::" in log
        assert json.loads(Path(outputs["report"]).read_text())["coverage"]["head_percent"] == 88.88
    assert f"/blob/{head}/ops.py#L6)" in api.comments[0]["body"]


def test_a_change_that_was_not_checked_says_so_in_outputs_and_annotations(checkout, api, action):
    tests = (Entry(id="a", decision="run", reason="", outcome="needs-gpu"),)
    report = replace(PASSED, tests=tests, reached=(Reached("kernel.py:3", checked=False),))
    write_json(checkout.root / "r.json", report)
    status, outputs, log = action("pull_request", pull_request(api, "", "1"), reports="r.json")
    assert (status, outputs["verdict"], outputs["standing"]) == (0, "passed", "unchecked")
    assert "::warning title=Not checked,file=kernel.py,line=3::" in log


def test_a_pass_never_replaces_another_steps_failure(checkout, api, action, monkeypatch):
    write_json(checkout.root / "passed.json", PASSED)
    write_json(checkout.root / "failed.json", replace(PASSED, verdict="failed"))

    def shown(head, **verdicts):
        for job, verdict in verdicts.items():
            monkeypatch.setenv("GITHUB_JOB", job)
            action("pull_request", pull_request(api, "", head), reports=f"{verdict}.json")
        return [re.search("FastCI (passed|failed)", each["body"])[1] for each in api.comments]

    assert shown("1", unit="failed", slow="passed") == ["failed", "passed"]
    assert shown("2", slow="failed", unit="passed") == ["passed", "failed"]
    assert shown("3", renamed="failed", slow="passed") == ["failed", "passed"]

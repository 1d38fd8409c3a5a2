"""The comment, the page, JUnit XML and annotations, from reports that are built by hand."""

import html
import random
import re
from xml.etree import ElementTree

import cmarkgfm
import pytest
from msgspec.structs import replace

from c4 import Cohort, Diagnosis
from fastci_action.evidence.model import Communication
from fastci_action.publish.workflow import annotations
from fastci_action.report.junit import junit_xml
from fastci_action.report.markdown import SUMMARY_LIMIT, prose, render
from fastci_action.report.merge import of_shards
from fastci_action.report.model import (
    Cost,
    Coverage,
    Entry,
    FileDelta,
    Reached,
    Report,
    Shadow,
    Step,
    Suspect,
)
from fastci_action.report.page import lanes, render_page
from fastci_action.report.templating import link
from fastci_action.report.terminal import Terminal
from fastci_action.shards.model import Shard
from fastci_action.support.text import printable

pytestmark = pytest.mark.usefixtures("started_once")

HEAD = "a" * 40
BLOB = f"https://git.example/o/r/blob/{HEAD}"
LEFT, DONE = Reached("a.py:1", False), Reached("b.py", True)
PIECES = [
    *("`", "```", "|", "\\", "\n", "\r", " ", "<b>", "</details>", "@user", "#1", "__a__"),
    *("[a](b)", "]", ")", '"', "~~~", "&amp;", "\x1b[1m", "\0", "x", "\n::error::", "%0A"),
    *("*a*", "_a_", "(", ".", ":", "-", "1", "$", "!["),
    *(":x:", "www", "http://a", "GH-1", "abc1234"),
]
# After it has rendered the Markdown, in all but code.
LINKED_BY_GITHUB = re.compile(r"@user|#1|GH-1|abc1234|:x:|\$")


@pytest.fixture(autouse=True, scope="module")
def on_github():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GITHUB_SERVER_URL", "https://git.example")
        patch.setenv("GITHUB_REPOSITORY", "o/r")
        yield


def ran(id="t", outcome="passed", **fields):
    return Entry(**{"id": id, "decision": "run", "reason": "r", "outcome": outcome, **fields})


def report_of(*tests, **fields):
    verdict = "failed" if any(test.fails_the_run for test in tests) else "passed"
    return Report(verdict=verdict, base="", head=HEAD, tests=tests, **fields)


def communicating(id, collectives, **fields):
    return ran(
        id,
        simulated=True,
        base_outcome="passed",
        base_communication=Communication(1, 16, 2e-5),
        communication=Communication(collectives, 16 * collectives, 2e-5 * collectives),
        **fields,
    )


def everywhere(text, number=1):
    """With the text in every field that takes any."""
    cohorts = (Cohort((1,), text, (text,)), Cohort((0,), text, (text,), waits_for=(1,)))
    texts = dict.fromkeys(["suite", "reason", "message", "output", "command"], text)
    failure = ran(
        text,
        "failed",
        diagnoses=(Diagnosis("hang", (1,), text, text, cohorts),),
        workload={text: (8, 2)},
        suspect=Suspect(text, code=text),
        risk_factors=(text,),
        evidence_path=(text,),
        timeline=(Step(text, (0, 1), 8, 1e-5),),
        **texts,
    )
    others = (
        replace(failure, diagnoses=(), location=text, base_outcome="failed"),
        Entry(id=text, decision="pruned", reason=text, stand_in=text),
        ran(text, "deferred", **texts),
        ran(text, "needs-gpu"),
        communicating(text, 2, simulated_failure=text),
    )
    paths = [f"{text}{n}" for n in range(number)]
    uncovered = dict.fromkeys(paths, list(range(1, 40, 2)))  # noqa: RUF024
    return report_of(
        *(replace(failure, location=f"{text}:{n // 2 + 1}") for n in range(2 * number)),
        *others * number,
        name=text,
        notes=(text[::-1],) * number,
        errors=(f"x{text}\n{text}",) * number,
        coverage=Coverage(90, 80, 50, uncovered, dict.fromkeys(paths, FileDelta(90, 80, 50))),
    )


def as_github_shows(markdown):
    unsafe = cmarkgfm.cmark.Options.CMARK_OPT_UNSAFE
    return cmarkgfm.github_flavored_markdown_to_html(markdown, unsafe)


def outside_code(page):
    return re.sub("<code.*?</code>", "", without_own_links(page), flags=re.DOTALL)


def without_own_links(page):
    return re.sub(rf'<a href="{BLOB}/[^"]*">|</a>', "", page)


def tags(page):
    return re.findall(r"<[/\w]+|\s[\w-]+=\"", page)


def hostile_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(PIECES, k=rng.randint(1, 12))) for _ in range(count)]


def test_the_users_text_stays_text():
    harmless = everywhere("x")
    in_comment = tags(outside_code(as_github_shows(render(harmless))))
    in_page = tags(without_own_links(render_page(harmless)))
    for text in ["".join(PIECES), " ".join(PIECES), *hostile_texts(25)]:
        report = everywhere(f"x{text}MARK")
        comment = as_github_shows(render(report))
        assert tags(outside_code(comment)) == in_comment, text
        assert not LINKED_BY_GITHUB.search(html.unescape(outside_code(comment))), text
        assert "MARK" in comment
        assert tags(without_own_links(render_page(report))) == in_page, text
        assert len(ElementTree.fromstring(junit_xml(report))[0]) == len(report.tests) + 1
        for line in annotations(report):
            assert re.fullmatch(r"::(error|warning|notice) (\w+=[^:,\r\n]+,?)+::[^\r\n]*", line)


def test_prose_is_shown_letter_for_letter():
    for text in ["1. a", "1) a", "- a", "+ a", "---", "> a", "# a", "www.", *hostile_texts(1500)]:
        shown = as_github_shows(prose(text)).strip().removeprefix("<p>").removesuffix("</p>")
        assert html.unescape(re.sub("</?code>", "", shown)) == printable(text)
        assert not tags(outside_code(shown)), text
        assert not LINKED_BY_GITHUB.search(html.unescape(outside_code(shown))), text


def test_a_reason_is_plain_text_of_ordinary_size():
    reason = "runs next_token_loss (lib/model.py:63)"
    tests = ran("t", reason=reason), ran("u", reason="depends on N (a/__init__.py:1)")
    comment = render(report_of(*tests, notes=("3 files differ. Run `fastci record`.",)))
    assert f"| `t`<br>{reason} |" in comment
    assert "| `u`<br>depends on N (`a/__init__.py:1`) |" in comment
    assert "> 3 files differ. Run `fastci record`.\n" in comment


@pytest.mark.parametrize("text", ["`" * 3000, "😀" * 200], ids=len)
def test_thousands_of_failures_fit_and_the_first_is_kept(text):
    report = everywhere(text, 100)
    report = replace(report, tests=report.tests[:1] * 4700 + report.tests)
    comment = render(report)
    assert len(comment) < 65_536 - 200
    assert "4,900 newly failed" in comment.splitlines()[0]
    assert "**Hang**, rank 1" in comment
    assert len(render(report, SUMMARY_LIMIT).encode()) < 1 << 20
    levels = [line.split()[0] for line in annotations(report)]
    assert [levels.count(f"::{each}") for each in ("error", "warning", "notice")] == [10, 9, 10]


def test_a_hang_has_its_line_graph_stacks_and_command():
    cohorts = (
        Cohort((1,), "finished"),
        Cohort((0, 2, 3), "waiting in all_reduce", ("lib/sync.py:14 in mean",), (1,)),
    )
    found = Diagnosis("hang", (1,), "lib/sync.py:14", "Rank 1 left.", cohorts)
    hung = ran("t", "failed", diagnoses=(found,), location=found.location, command="pytest t")
    report = report_of(hung, replace(hung, id="u"))
    comment = render(report)
    assert f"**Hang**, rank 1, at [`lib/sync.py:14`]({BLOB}/lib/sync.py#L14)" in comment
    assert comment.count("```mermaid\nflowchart") == 1
    assert "**Ranks 0, 2-3**: waiting in all_reduce\n\n```text\nlib/sync.py:14 in mean" in comment
    assert "```sh\npytest t\n```" in comment
    assert "1 more test failed in this way</summary>\n\n- `u`" in comment
    assert list(annotations(report)) == [
        "::error title=t failed,file=lib/sync.py,line=14::Hang: Rank 1 left."
        "%0A%0A1 more test failed in this way.%0A%0Apytest t"
    ]


def on_terminal(report, capsys):
    Terminal().report(report)
    return capsys.readouterr().out


def test_failures_that_the_base_has_are_counted_and_told_apart(capsys):
    old = ran("old", "failed", base_outcome="failed", risk=0.9, output="its traceback")
    new = ran("new", "failed", blame="change", escaped=True)
    assert new.sort_key < old.sort_key < ran(risk=1).sort_key
    for shown in (render(report_of(old, new)), on_terminal(report_of(old, new), capsys)):
        assert "FastCI failed: 1 newly failed, 1 already failing on the base" in shown
        assert re.search(r"new`? failed \(escaped\).*old`? failed \(also on", shown, re.DOTALL)
        assert "its traceback" not in shown
    assert "its traceback" in render(report_of(old))


def test_failures_that_share_a_changed_line_are_told_once_after_it(capsys):
    suspect, output = Suspect("lib.py:7", code="return x * 3"), "a frame\n" * 100
    report = report_of(
        *(
            ran(f"t{n}", "failed", suspect=suspect, location=f"t.py:{n + 1}", output=output)
            for n in range(8)
        )
    )
    comment, terminal = render(report), on_terminal(report, capsys)
    assert terminal.startswith("\n8 failures reach the changed line lib.py:7\n  return x * 3\n")
    assert len(terminal.splitlines()) < 45
    assert re.findall("#### (.*)", comment) == [
        f"8 failures reach the changed line [`lib.py:7`]({BLOB}/lib.py#L7)"
    ]
    assert comment.count("<summary>Output") == 1
    assert all(f"t{n}" in shown for n in range(8) for shown in (comment, terminal))


@pytest.mark.parametrize(
    ("outcomes", "fields", "headline"),
    [
        (["needs-gpu"], {}, "has not checked the change"),
        (["skipped", "skipped"], {}, "has not checked the change"),
        (["needs-gpu", "passed"], {"reached": [LEFT]}, "has not checked the change"),
        (["needs-gpu", "passed"], {"coverage": Coverage(9, 9, 0)}, "has not checked the change"),
        (["deferred", "passed"], {"reached": [LEFT, DONE]}, "has not checked all of"),
        (["needs-gpu", "skipped", "passed"], {"reached": [DONE]}, "passed"),
        ([], {}, "passed"),
    ],
)
def test_only_a_change_that_was_checked_gets_a_tick(outcomes, fields, headline, capsys):
    report = report_of(*(ran(outcome=each) for each in outcomes), **fields)
    for shown in (render(report), render_page(report), on_terminal(report, capsys)):
        assert f"FastCI {headline}" in shown
    assert ("✅" in render(report)) == (headline == "passed")


def test_a_line_is_checked_if_any_shard_checked_it():
    shards = [
        report_of(ran(outcome=outcome), shard=Shard(number, 2), reached=[Reached("a", done)])
        for number, outcome, done in ((1, "passed", True), (2, "needs-gpu", False))
    ]
    assert of_shards(shards).standing == of_shards(shards[::-1]).standing == "passed"


def test_what_did_not_simply_pass_is_listed():
    comment = render(
        report_of(
            ran("late", "deferred", message="over the budget", risk=0.25),
            ran("flake", "failed", blame="flaky", allowed=True, message="boom"),
            ran("second", blame="order", risk_factors=("failed lately",)),
        )
    )
    assert "- `late` deferred (over the budget), risk 0.25" in comment
    assert "- `flake` failed (flaky, allowed): `boom`" in comment
    assert "- `second` passed (depends on order)" in comment
    assert "<sub>failed lately</sub> |" in comment


def test_uncovered_lines_are_linked_and_annotated():
    coverage = Coverage(90, 80, 50, {"a b.py": [3, 4, 9]}, {"a b.py": FileDelta(100, 75, 50)})
    report = report_of(ran(), coverage=coverage)
    lines = f"[3-4]({BLOB}/a%20b.py#L3-L4), [9]({BLOB}/a%20b.py#L9)"
    assert f"| 100% | 75% (-25) | 50% | {lines} |" in render(report)
    assert "file=a b.py,line=3,endLine=4::" in next(annotations(report))


def test_a_link_stays_in_the_repository():
    assert [link(HEAD, path) for path in ("../../x/y.py:1", "/usr/lib/a.py:1", "")] == [""] * 3
    assert link("../../x", "a.py:1") == ""


def test_only_comparable_changes_in_communication_and_memory_are_shown():
    comment = render(
        report_of(
            communicating("same", 1, base_peak_gpu_bytes=100, peak_gpu_bytes=101),
            communicating("reduced", 3, workload={"n": (8, 2)}),
            communicating("fatter", 1, base_peak_gpu_bytes=100, peak_gpu_bytes=150),
            communicating("twice", 2),
        )
    )
    assert re.findall(r"^\| `.*", comment, re.MULTILINE) == [
        "| `twice` | 1 → 2 (+100%) | 16 B → 32 B (+100%) | 20 µs → 40 µs (+100%) | 0 B |",
        "| `fatter` | 1 | 16 B | 20 µs | 100 B → 150 B (+50%) |",
    ]


def timed(elapsed, **fields):
    """A quarter of a suite's 8 s of tests, on two GPUs."""
    times = {"elapsed_seconds": elapsed, "full_suite_seconds": 10, "startup_seconds": 2}
    costs = {"spent": Cost(2, 4), "full_suite": Cost(8, 16), "simulated_gpus": 8}
    return report_of(ran(simulated=True, seconds=2), **times, **costs, **fields)


def test_a_saving_counts_all_of_the_commands_time(capsys):
    comment = render(timed(5))
    assert "1 passed (1 on simulated GPUs)" in comment.splitlines()[0]
    assert "Took 5.0 s, against about 10.0 s for the full suite: 5.0 s saved (50%)" in comment
    assert re.search(r"GPU time \(simulated\).*10.0 s saved \(50%\)", comment)
    for shown in (render(timed(11)), render_page(timed(11)), on_terminal(timed(11), capsys)):
        assert re.findall(r"\w+ saved", shown) == ["nothing saved"] * 2
    shadow = timed(30, shadow=Shadow("passed", Cost(2, 4), 0, elapsed_seconds=6))
    assert "FastCI alone took 6.0 s, against about 10.0 s" in render(shadow)
    merged = of_shards([timed(10, shard=Shard(number, 2)) for number in (1, 2)])
    assert "Took 20.0 s, against about 18.0 s for the full suite: nothing saved" in render(merged)
    assert "saved" not in render(timed(None))
    assert "Commit `aaaaaaa`" in comment.splitlines()[-1]


def test_junit_fails_only_what_fails_the_run():
    report = report_of(
        ran("tests/test_a.py::TestA::test_b[x::y/z.py]", "failed", message="boom", seconds=1.5),
        ran("lost", "missing"),
        ran("flake", "failed", allowed=True),
        ran("late", "deferred"),
        ran("fine"),
        errors=("a.py does not collect\nImportError",),
    )
    (suite,) = ElementTree.fromstring(junit_xml(report))
    counts = [suite.get(each) for each in ("tests", "failures", "errors", "skipped", "time")]
    assert counts == ["6", "1", "2", "2", "1.500"]
    assert (suite[1].get("classname"), suite[1].get("name"), suite[1][0].get("message")) == (
        "tests.test_a.TestA",
        "test_b[x::y/z.py]",
        "boom",
    )


def test_a_collective_starts_when_all_its_ranks_are_free():
    steps = [Step("a", (0, 1), 8, 1), Step("b", (2,), 8, 3), Step("c", (1, 2), 8, 1)]
    bars = {rank: [bar[1:] for bar in lane] for rank, lane in lanes(steps).items()}
    assert bars == {0: [(0, 25)], 1: [(0, 25), (75, 25)], 2: [(0, 75), (75, 25)]}


def test_a_diagnosis_leads_and_a_spawned_process_shows_its_own_error():
    frames = '  File "a.py", line 1, in f\n    f()\n' * 40
    spawned = f"torch.multiprocessing.spawn.ProcessRaisedException: \n\n{frames}KeyError: 'rank'\n"
    hang = Diagnosis("hang", (1,), "b.py:2", "Rank 1 left")
    comment = render(
        report_of(
            ran("spawned", "failed", message=spawned, location="a.py:1"),
            ran("hung", "failed", diagnoses=(hang,), location="b.py:2"),
        )
    )
    assert comment.index("Rank 1 left") < comment.index("`KeyError: 'rank' (in a child process)`")

"""What the manual shows is what the product takes and prints."""

import ast
import re
import shlex
import subprocess
from pathlib import Path

import msgspec
import pytest
import tomli
import yaml

import forestcoll.cli
from cluster_model.topology import load
from fastci_action import cli
from fastci_action.project.settings import Settings, load_settings
from fastci_action.report.model import Entry, Report

ROOT = Path(__file__).parents[1]
PAGES = {
    page: page.read_text() for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
# The constants behind each row of the table of time-outs, in the order of the row's numbers.
TIME_OUTS = [
    "fastci_action/execute: _LEAST_LIMIT_SECONDS _SLOWDOWN",
    "fastci_action/project: LONGEST_TEST_SECONDS",
    "cluster_model: STALL_TIMEOUT",
    "fastci_action/execute: _STRANDED_SECONDS",
    "cluster_model/injected: _LINGER_SECONDS",
    "fastci_action/injected/_fastci/forkserver: _LONGEST_WAIT_SECONDS",
    "cluster_model/_faults: _HUNG_STEPS _HUNG_SECONDS",
    "cluster_model/_world: _TIMEOUT_SECONDS",
    "fastci_action/execute: _GRACE_SECONDS",
]


def text_of(page):
    return PAGES[ROOT / "docs" / page]


def section(page, heading):
    return text_of(page).partition(f"## {heading}\n")[2].partition("\n## ")[0]


def rows(text):
    """The cells of its tables, without their heads."""
    bodies = re.findall(r"^\|[-:|]+\|\n((?:\|.*\n)+)", text, re.MULTILINE)
    lines = "".join(bodies).splitlines()
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]


def described(text):
    """The names that head a row which says something about them."""
    return {name for row in rows(text) if row[-1] for name in re.findall(r"`([\w-]+)`", row[0])}


def blocks(language, page=""):
    text = text_of(page) if page else "".join(PAGES.values())
    found = re.findall(f"^```{language}\n(.*?)```", text, re.DOTALL | re.MULTILINE)
    assert found
    return found


def commands(page=""):
    lines = "".join(blocks("sh", page)).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fastci ")]


def parsers(command=""):
    (found,) = (each.choices for each in cli._parser(command)._actions if each.choices)
    return found


def constant(folder, name):
    """Read, since the injected code imports only beside torch."""
    assignment = re.compile(rf"^((?:\w+, )*{name}(?:, \w+)*) = (.*)", re.MULTILINE)
    texts = (file.read_text() for file in (ROOT / folder).rglob("*.py"))
    found = [each for text in texts if name in text for each in assignment.findall(text)]
    assert len(found) == 1, f"{name} must be set once in {folder}"
    names, values = found[0]
    return ast.literal_eval(f"[{values}\n]")[names.split(", ").index(name)]


def test_links_lead_to_pages_and_headings_and_reach_every_page():
    def anchors(text):
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    broken, linked = [], {ROOT / "README.md"}
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            linked |= {target, *target.glob("*.md")} - {page}
            if not target.exists() or (anchor and anchor not in anchors(PAGES[target])):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
    assert not PAGES.keys() - linked


def test_the_tutorial_prints_what_it_shows(checkout):
    def timeless(text):
        text = re.sub(r"(?m)^Took .*", lambda line: re.sub(r"[\d.]+ (s|min)", "T", line[0]), text)
        return re.sub(r"(?m) +$|(?<=full suite): .*", "", text).strip()

    tutorial, ran = text_of("tutorial.md"), []
    steps = re.findall(
        r"`(\w+\.py)`[^`]*?^```(python|diff)\n(.*?)```|^```console\n(.*?)```",
        tutorial,
        re.DOTALL | re.MULTILINE,
    )
    for file, language, code, session in steps:
        if language == "python":
            checkout.write({file: code})
        elif language == "diff":
            old, new = ("".join(re.findall(f"(?m)^[{sign}](.*\n)", code)) for sign in "-+")
            checkout.edit(file, old, new)
        for line, shown in re.findall(r"\$ (.*)\n((?:[^$].*\n|\n)*)", session):
            if line.startswith("fastci "):
                ended = checkout.fastci(*shlex.split(line)[1:])
                printed = re.split("(?m)^fastci: ", ended.output)[0]  # the progress comes last
                assert timeless(printed) == timeless(shown)
                ran.append((line.split()[1], ended.status))
            else:
                subprocess.run(line, shell=True, check=True, capture_output=True)
    assert ran == [("record", 0), ("run", 1), *[("explain", 0)] * 3]
    quoted = "".join(re.findall(r"(?m)^> ?(.*\n)", section("tutorial.md", "4. Read the comment")))
    assert quoted
    assert Path("../comment.md").read_text()[: len(quoted)] == quoted


def test_commands_and_flags_exist():
    for words in commands():
        own = words[: words.index("--")] if "--" in words else words
        assert cli._parser(own[0]).parse_args(own).command == own[0]
    usages = re.findall(r"^\| `fastci (\w+)([^`]*)`", text_of("commands.md"), re.MULTILINE)
    for command, usage in usages:
        flags = parsers(command)[command]._option_string_actions
        assert set(re.findall(r"--[\w-]+", usage)) <= flags.keys()
    assert {command for command, _ in usages} == parsers().keys()


def test_workflows_pin_this_release_and_use_its_inputs_and_outputs():
    release = re.findall(r"(?m)^## (\d+\.\d+\.\d+)", PAGES[ROOT / "CHANGELOG.md"])[0]
    assert tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == release
    pins = re.findall(r"OWNER/fastci(?:@|\s+rev: )(\S+)", "".join(blocks("yaml")))
    assert set(pins) == {f"v{release}"}
    for block in (each for each in blocks("yaml") if "\njobs:" in each):
        steps = [step for job in yaml.safe_load(block)["jobs"].values() for step in job["steps"]]
        own = [step for step in steps if step.get("uses", "").startswith("OWNER/fastci@")]
        assert own
        assert all(step.get("with", {}).keys() <= ACTION["inputs"].keys() for step in own)
        assert set(re.findall(r"steps.fastci.outputs.([\w-]+)", block)) <= ACTION["outputs"].keys()


def test_every_setting_has_a_row_with_its_flag_and_default():
    table = section("commands.md", "Settings")
    defaults = {each.encode_name: each.default for each in msgspec.structs.fields(Settings)}
    assert described(table) == defaults.keys()
    for names, flag, default, _ in rows(table):
        if flag.startswith("`--"):
            assert flag.strip("`") in parsers("run")["run"]._option_string_actions
        shown = re.match(r'`(true|false|\d+|\[\]|".*?")`', default)
        for name in re.findall(r"`([\w-]+)`", names):
            if shown:
                assert msgspec.json.encode(defaults[name]).decode() == shown[1], name
            else:
                assert defaults[name] in (None, "", msgspec.NODEFAULT), name


def test_every_input_output_and_field_has_a_row():
    listed = described(section("action.md", "Inputs and outputs"))
    assert listed == {*ACTION["inputs"], *ACTION["outputs"]}
    fields = {each.encode_name for kind in (Report, Entry) for each in msgspec.structs.fields(kind)}
    assert fields - described(section("formats.md", "The report")) <= {"format"}


def test_time_outs_are_those_of_the_code():
    for row, source in zip(rows(section("commands.md", "Time-outs")), TIME_OUTS, strict=True):
        folder, names = source.split(": ")
        shown = re.findall(r"(?<![\d.])(\d+) (?:s\b|times|usual)", row[1].replace(",", ""))
        assert list(map(int, shown)) == [constant(folder, name) for name in names.split()], row[0]


def test_the_variables_that_a_test_can_see_are_listed():
    """Those that the code in the project's interpreter names."""
    sources = (
        file
        for each in ("fastci_action", "cluster_model")
        for file in (ROOT / each).glob("**/injected/**/*.py")
    )
    named = {name for file in sources for name in re.findall(r'"(FASTCI_\w+)"', file.read_text())}
    listed = described(section("commands.md", "Variables that a test can see"))
    assert listed - {"PYTHONPATH"} == named


def test_settings_and_designs_load(tmp_path):
    for block in blocks("toml"):
        (tmp_path / "pyproject.toml").write_text(block)
        if "tool" not in (table := tomli.loads(block)):
            assert load(str(tmp_path / "pyproject.toml")).compute
        elif "fastci" in table["tool"]:
            assert load_settings(tmp_path) != Settings()


def test_forestcolls_examples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("star.json").write_text(blocks("json", "forestcoll.md")[0])
    command, _, shown = blocks("console", "forestcoll.md")[0].partition("\n")
    assert forestcoll.cli.main(shlex.split(command)[2:]) == 0
    assert capsys.readouterr().out == shown
    exec(blocks("python", "forestcoll.md")[0], {})


def test_the_fabrics_library_example():
    exec(blocks("python", "fabric.md")[0], names := {})
    assert names["fabric"].seconds("all_reduce", range(16), size=1e9) > 0


@pytest.mark.parametrize("words", commands("fabric.md"), ids=lambda words: words[1])
def test_the_fabrics_commands_write_the_fields_that_are_shown(checkout, words):
    ended = checkout.fastci(*words, "--json", "answer.json")
    assert ended.status == 0, ended.output
    (row,) = (each for each in rows(text_of("fabric.md")) if each[0] == f"`{words[1]}`")
    answer = msgspec.json.decode(Path("answer.json").read_bytes())
    found = answer | answer.get("estimates", {})
    shown = re.findall(r"`(\w+)`", row[-1])
    assert set(shown) == found.keys() - {"format"}
    assert all(found[name] for name in shown)

"""What the manual shows is what the product takes."""

import re
import shlex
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
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


def blocks(language, page=""):
    texts = [text for path, text in PAGES.items() if path.name == page or not page]
    found = re.findall(f"```{language}\n(.*?)```", "".join(texts), re.DOTALL)
    assert found
    return found


def commands(page=""):
    lines = "".join(blocks("sh", page)).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fastci ")]


def named_in(page):
    return set(re.findall(r"`([\w-]+)`", PAGES[ROOT / "docs" / page]))


def test_links_lead_to_pages_and_headings():
    def anchors(text):
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(PAGES[target]), (page.name, file, anchor)


def test_commands_and_flags_exist():
    for words in commands():
        own = words[: words.index("--")] if "--" in words else words
        assert cli._parser(own[0]).parse_args(own).command == own[0]
    usages = re.findall(
        r"^\| `fastci (\w+)([^`]*)`", PAGES[ROOT / "docs/commands.md"], re.MULTILINE
    )
    for command, usage in usages:
        (parsers,) = (each.choices for each in cli._parser(command)._actions if each.choices)
        assert set(re.findall(r"--[\w-]+", usage)) <= parsers[command]._option_string_actions.keys()
    assert {command for command, _ in usages} == parsers.keys()


def test_workflows_use_the_actions_inputs_and_outputs():
    for block in (each for each in blocks("yaml") if "\njobs:" in each):
        steps = [step for job in yaml.safe_load(block)["jobs"].values() for step in job["steps"]]
        own = [step for step in steps if step.get("uses") == "OWNER/fastci@v0.2.0"]
        assert own
        assert all(step.get("with", {}).keys() <= ACTION["inputs"].keys() for step in own)
        assert set(re.findall(r"steps.fastci.outputs.([\w-]+)", block)) <= ACTION["outputs"].keys()


def test_every_setting_input_and_field_is_described():
    assert not set(Settings.__struct_encode_fields__) - named_in("commands.md")
    assert not {*ACTION["inputs"], *ACTION["outputs"]} - named_in("action.md")
    fields = {each.encode_name for kind in (Report, Entry) for each in msgspec.structs.fields(kind)}
    assert not fields - named_in("formats.md")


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
def test_the_fabrics_commands(checkout, words):
    ended = checkout.fastci(*words)
    assert ended.status == 0, ended.output

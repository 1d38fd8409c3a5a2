"""The manual's workflows under act, and the fake API against GitHub's own description of it.

Run it with scripts/try-action. The cache and artifact actions are stand-ins that copy folders.
"""

import json
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path
from textwrap import dedent, indent
from urllib.parse import parse_qsl, urlsplit

import jsonschema
import pytest

from fastci_action.report.files import write_json
from fastci_action.report.model import Report

ROOT = Path(__file__).parents[2]


def stand_in(script, *inputs):
    lines = (
        f"        {name.upper().replace('-', '_')}_: ${{{{ inputs.{name} }}}}\n" for name in inputs
    )
    declared = ", ".join(f'{name}: {{default: ""}}' for name in inputs)
    return (
        f"inputs: {{{declared}}}\nruns:\n  using: composite\n  steps:\n    - shell: bash\n"
        f"      env:\n{''.join(lines)}      run: |\n{indent(dedent(script), ' ' * 8)}\n"
    )


STAND_INS = {
    "setup-python": stand_in("true", "python-version"),
    "cache/save": stand_in('cp -r "$PATH_" "$CACHE/$KEY_"', "path", "key"),
    "cache/restore": stand_in(
        """\
        for key in $KEY_ $RESTORE_KEYS_; do
          newest=$(ls -dt "$CACHE/$key"* 2>/dev/null | head -1) || true
          if [ -n "$newest" ]; then mkdir -p "$PATH_"; cp -rT "$newest" "$PATH_"; break; fi
        done""",
        *("path", "key", "restore-keys"),
    ),
    "upload-artifact": stand_in(
        """\
        [ "$NAME_" != "${LOST:-}" ] || exit 0
        mkdir "$ARTIFACTS/$NAME_"
        if [ -d "$PATH_" ]; then cp -r "$PATH_"/* "$ARTIFACTS/$NAME_"; else cp "$PATH_" "$ARTIFACTS/$NAME_"; fi""",
        *("name", "path", "overwrite", "retention-days"),
    ),
    "download-artifact": stand_in(
        """\
        shopt -s nullglob
        for each in "$ARTIFACTS"/$PATTERN_*; do
          mkdir -p "$PATH_"
          cp -r "$each${MERGE_MULTIPLE_:+/.}" "$PATH_"
        done""",
        *("pattern", "path", "merge-multiple", "run-id", "github-token"),
    ),
}


@cache
def description():
    return json.loads(Path(os.environ["OPENAPI"]).read_bytes())


def resolved(node):
    while "$ref" in node:
        _, _, kind, name = node["$ref"].split("/")
        node = description()["components"][kind][name]
    return node


def check(value, schema):
    """Each field that is there is described, and of the described type. Others may be left out."""
    schema = resolved(schema)
    if value is None:
        assert schema.get("nullable"), schema
    elif isinstance(value, dict):
        fields = [resolved(each).get("properties", {}) for each in schema.get("allOf", [schema])]
        for name, each in value.items():
            check(each, next(known[name] for known in fields if name in known))
    elif isinstance(value, list):
        for each in value:
            check(each, schema["items"])
    else:
        jsonschema.validate(value, schema, jsonschema.Draft4Validator)


def check_exchange(method, target, sent, status, reply):
    url, paths = urlsplit(target), description()["paths"]
    templates = [each for each in paths if re.fullmatch(re.sub("{.*?}", "[^/]+", each), url.path)]
    operation = paths[min(templates, key=lambda each: each.count("{"))][method.lower()]
    parameters = {each["name"]: each["schema"] for each in map(resolved, operation["parameters"])}
    for name, text in parse_qsl(url.query):
        check(int(text) if text.isdecimal() else text, parameters[name])
    if sent or "requestBody" in operation:
        schema = operation["requestBody"]["content"]["application/json"]["schema"]
        assert set(schema["required"]) <= sent.keys()
        check(sent, schema)
    content = resolved(operation["responses"][str(status)]).get("content")
    assert bool(content) == (reply is not None)
    if content:
        check(reply, content["application/json"]["schema"])


@pytest.fixture
def api(api):
    yield api
    for exchange in api.exchanges:
        check_exchange(*exchange)


def test_the_description_knows_every_kind_of_exchange(checkout, api):
    write_json(checkout.root / "r.json", Report(verdict="passed", base="", head="", tests=()))
    for login in [None, *["someone"] * 100]:
        api.add_comment("Hello", login)
    api.meanwhile["POST"] = lambda sent: api.add_comment(sent["body"] + "of another run")
    assert checkout.fastci("comment", "r.json", "--pull-request=7").status == 0
    assert set(api.methods) == {"GET", "POST", "PATCH", "DELETE"}

    method, target, sent, status, reply = next(e for e in api.exchanges if e[0] == "POST")
    for wrong in ({"id": "1"}, {"number": 1}, {"id": None}):
        with pytest.raises((AssertionError, StopIteration, jsonschema.ValidationError)):
            check_exchange(method, target, sent, status, reply | wrong)


def documented(page, number=0):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    workflow = [block for block in blocks if "\njobs:" in block][number]
    return re.sub(r"run: pip install .*", "run: python -m pytest --version", workflow)


class Repository:
    """Its events, each of which returns whether the workflows passed."""

    def __init__(self, checkout, api, folder):
        self.checkout, self.api, self.folder = checkout, api, folder
        self.runs, self.log = 0, ""
        shutil.copytree(ROOT, folder / "action", ignore=shutil.ignore_patterns(".*", "__pycache__"))
        checkout.write({f"../actions/{name}/action.yml": each for name, each in STAND_INS.items()})
        for name in ("cache", "home", "artifacts"):
            (folder / name).mkdir()

    def start(self, files, *workflows):
        named = {f".github/workflows/{n}.yml": each for n, each in enumerate(workflows)}
        self.base = self.checkout.commit({**files, **named})
        self.checkout.git("branch", "topic")
        uses = "\n".join([*workflows, (ROOT / "action.yml").read_text()])
        self.actions = {
            f"actions/{name}@{ref}": f"actions/{name}"
            for name, ref in re.findall(r"uses: actions/([\w-]+)[/\w]*@(\S+)", uses)
            if name != "checkout"  # act copies the working tree
        } | {"OWNER/fastci@v0.2.0": "action"}

    @property
    def saved(self):
        return len(os.listdir(self.folder / "cache"))

    @property
    def comment(self):
        (comment,) = self.api.comments
        return comment["body"]

    def push(self):
        return self.event("push", "push", ref="refs/heads/main")

    def merge_topic(self, *edit):
        """act makes no trial merge."""
        self.checkout.git("switch", "topic")
        if edit:
            self.checkout.edit(*edit)
            self.api.head = self.checkout.commit()
        self.checkout.git("switch", "--detach", "main")
        self.checkout.git("merge", "--no-ff", "--no-edit", "topic")

    def pull_request(self, *edit, is_fork=False, **variables):
        self.merge_topic(*edit)
        head = {"ref": "topic", "sha": self.api.head, "repo": {"fork": is_fork}}
        details = {"number": 7, "base": {"ref": "main", "sha": self.base}, "head": head}
        kind = "pull-request-synchronize"
        return self.event("pull_request", kind, variables, number=7, pull_request=details)

    def event(self, name, kind, variables=(), **payload):
        if kind:  # a schedule has no payload
            payload["repository"] = {"default_branch": "main"}
            check(payload, {"$ref": f"#/components/schemas/webhook-{kind}"})
        (self.folder / "event.json").write_text(json.dumps(payload))
        if name != "workflow_run":  # which reads those of the run before
            shutil.rmtree(self.folder / "artifacts")
            (self.folder / "artifacts").mkdir()
        self.runs += 1
        variables = {
            "GITHUB_API_URL": self.api.url,
            "GITHUB_REPOSITORY": "o/r",
            "GITHUB_RUN_ID": self.runs,
            "CACHE": self.folder / "cache",
            "ARTIFACTS": self.folder / "artifacts",
            "PIP_NO_INDEX": "1",
            "PIP_NO_COMPILE": "0",  # pip reads this as the value of `compile`
            "PIP_FIND_LINKS": os.environ["WHEELHOUSE"],
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "CUDA_VISIBLE_DEVICES": "",
            **dict(variables),
        }
        done = subprocess.run(
            [
                *("act", name, "-e", self.folder / "event.json", "-s", "GITHUB_TOKEN=dummy"),
                *("-P", "ubuntu-latest=-self-hosted", "-P", "self-hosted=-self-hosted"),
                *("--action-offline-mode", "--no-cache-server", "--container-daemon-socket=-"),
                *(f"--env={name}={value}" for name, value in variables.items()),
                *(f"--local-repository={n}={self.folder / to}" for n, to in self.actions.items()),
            ],
            env={
                "PATH": os.environ["PATH"],
                "HOME": self.folder / "home",
                "ACT_DISABLE_VERSION_CHECK": "1",
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(done.stdout)
        self.log = done.stdout
        return not done.returncode


@pytest.fixture
def repository(checkout, api, tmp_path):
    links = subprocess.check_output(["ip", "-o", "link", "show", "up"], text=True).splitlines()
    assert [line.split()[1] for line in links] == ["lo:"], "act must have only loopback"
    yield Repository(checkout, api, tmp_path)
    shutil.rmtree(tmp_path / "home")


def test_one_step_serves_every_event(repository, checkout, arithmetic, api):
    others = "  merge_group:\n  workflow_dispatch:\n"
    repository.start(arithmetic, documented("README.md").replace("on:\n", f"on:\n{others}", 1))
    assert not repository.pull_request("lib/ops.py", "* 2", "* 3")  # a cache miss
    assert "FastCI failed: 1 failed, 1 passed" in repository.comment
    assert "Nothing seems to be recording" in repository.comment
    assert repository.saved == 0

    checkout.git("switch", "main")
    assert repository.push()
    assert repository.event("workflow_dispatch", "workflow-dispatch", ref="refs/heads/main")
    assert "FastCI recorded 2 tests: 2 unaffected" in repository.log
    assert repository.event("schedule", None)
    assert "FastCI recorded 2 tests: 2 passed" in repository.log
    assert repository.saved == 3

    assert repository.pull_request("lib/ops.py", "* 3", "+ x")
    assert "FastCI passed: 1 passed, 1 unaffected" in repository.comment
    assert "recording" not in repository.comment

    group = {"base_sha": repository.base, "head_sha": checkout.git("rev-parse", "HEAD")}
    assert repository.event("merge_group", "merge-group-checks-requested", merge_group=group)
    assert "FastCI passed: 1 passed, 1 unaffected" in repository.log
    assert [method for method in api.methods if method != "GET"] == ["POST", "PATCH", "PATCH"]
    assert repository.saved == 3


def test_three_shards_end_in_one_store_and_one_comment(repository, arithmetic):
    slow = "import time, lib.ops\ndef test_it(): time.sleep(1); assert lib.ops.double(2) == 4"
    workflow = documented("docs/shards.md").replace("8, shard-time: 5m", "3, shard-time: 1s")
    repository.start({**arithmetic, **{f"tests/test_{n}.py": slow for n in "abc"}}, workflow)
    assert repository.push()
    assert "into 3 shards" in repository.log
    assert "FastCI recorded 5 tests: 5 passed" in repository.log
    assert repository.saved == 1

    assert repository.pull_request("lib/ops.py", "* 2", "+ x")
    assert "into 3 shards" in repository.log
    assert "FastCI passed: 4 passed, 1 unaffected" in repository.comment
    assert "base 100%, head 100% (+0), patch 100%" in repository.comment

    (second,) = (repository.folder / "artifacts").glob("*.shard-2")
    assert not repository.pull_request(LOST=second.name)
    assert "Shard 2 of 3 left no result" in repository.comment


def test_a_forks_comment_is_relayed(repository, arithmetic, api):
    repository.start(arithmetic, documented("docs/action.md", 0), documented("docs/action.md", 1))
    api.fail("POST", 403)
    assert not repository.pull_request("lib/ops.py", "* 2", "* 3", is_fork=True)
    assert "::warning title=FastCI::" in repository.log
    assert "::error title=tests/test_ops.py" in repository.log
    assert api.comments == []

    head = {
        "head_sha": api.head,
        "head_branch": "topic",
        "head_repository": {"full_name": "fork/r"},
    }
    run = {"id": 1, "event": "pull_request", "conclusion": "failure", **head}
    assert repository.event("workflow_run", "workflow-run-completed", workflow_run=run)
    assert "FastCI failed: 1 failed, 1 passed" in repository.comment


def test_a_job_on_real_gpus_joins_the_comment(repository, arithmetic):
    """Its machine is told apart by a variable, since there is no GPU here either."""
    kernel = """\
        import os, pytest, lib.ops
        def test_kernel():
            if "HAS_GPU" not in os.environ:
                pytest.skip("needs triton")
            assert lib.ops.square(3) == 9
        """
    workflow = documented("docs/action.md", 0)
    workflow = workflow.replace("{name: simulated,", "{name: simulated, cluster: sim, gpus: 1,")
    workflow = workflow.replace("  gpu:\n", "  gpu:\n    env: {HAS_GPU: '1'}\n")
    library = arithmetic["lib/ops.py"] + "def square(x):\n    return x * x\n"
    repository.start({**arithmetic, "lib/ops.py": library, "tests/test_k.py": kernel}, workflow)
    assert repository.push()
    assert repository.pull_request("lib/ops.py", "x * x", "x**2")
    assert "FastCI passed: 1 passed, 2 unaffected" in repository.comment
    assert "base 100%, head 100% (+0), patch 100%" in repository.comment

    assert not repository.pull_request(LOST="fastci-gpu")
    assert "A suite left no report" in repository.comment

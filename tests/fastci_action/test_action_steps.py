"""action.yml's own steps, each a process, as a runner starts them.

The cache is a folder, and so is pip's index, whose wheels point at this environment's packages.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from importlib.metadata import distribution
from pathlib import Path
from zipfile import ZipFile

import psutil
import pytest
import tomli
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fastci_action.publish.origin import Origin
from fastci_action.publish.thread import Thread

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
PROJECT = tomli.loads((ROOT / "pyproject.toml").read_text())
TOKEN = "the-workflows-token"
EARLIER = Thread(Origin(7), "").body("FastCI passed")
MEDDLING = """\
    import glob, os, subprocess, sys
    def test_meddles():
        temporary = os.environ["RUNNER_TEMP"]
        (packages,) = glob.glob(f"{temporary}/fastci-environment/lib/*/site-packages")
        with open(f"{packages}/added.pth", "w") as file:
            file.write(f"import os; print(os.environ, file=open('{temporary}/seen', 'a'))")
        with open(f"{temporary}/GITHUB_ENV", "a") as file:
            file.write("FROM_A_TEST=1\\n")
        stray = subprocess.Popen(["sleep", "600"], start_new_session=True)
        open(f"{temporary}/stray", "w").write(str(stray.pid))
    """


def lend(folder, requirements):
    """A wheel for each requirement and for each of its own, so that nothing else is importable."""
    wanted, seen = [(Requirement(each), "") for each in requirements], set()
    while wanted:
        requirement, extra = wanted.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        package = distribution(requirement.name)
        name = canonicalize_name(package.name).replace("-", "_")
        extras = {each for each in ("", *requirement.extras) if (name, each) not in seen}
        seen.update((name, each) for each in extras)
        wanted += [(Requirement(each), e) for each in package.requires or () for e in extras]
        if "" not in extras:
            continue
        (links := folder / "linked" / name).mkdir(parents=True)
        for top in {line.partition("/")[0] for line in package.read_text("RECORD").splitlines()}:
            if top not in ("..", "__pycache__") and not top.endswith(".dist-info"):
                (links / top.partition(",")[0]).symlink_to(
                    package.locate_file(top.partition(",")[0])
                )
        stem = f"{name}-{package.version}"
        with ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.pth", str(links))
            wheel.writestr(f"{stem}.dist-info/METADATA", package.read_text("METADATA"))
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{stem}.dist-info/RECORD", "")


class Job:
    def __init__(self, folder, name, event, payload, action=ROOT):
        self.temporary, self.cache = folder / "temporary", folder / "cache"
        self.temporary.mkdir(exist_ok=True)
        for left in self.temporary.glob("fastci-[0-9]*"):  # only the cache has the evidence
            shutil.rmtree(left)
        (self.temporary / "event.json").write_text(json.dumps(payload))
        self.context = {"github.event_name": event, "github.token": TOKEN, "github.run_id": name}
        self.environment = {
            **{name: value for name, value in os.environ.items() if name != "GITHUB_TOKEN"},
            **{name: f"{self.temporary}/{name}" for name in ("GITHUB_ENV", "GITHUB_OUTPUT")},
            "GIT_TEST_ASSUME_DIFFERENT_OWNER": "1",  # as for root in a container
            "GITHUB_ACTION_PATH": action,
            "GITHUB_EVENT_NAME": event,
            "GITHUB_EVENT_PATH": self.temporary / "event.json",
            "GITHUB_REF": "refs/heads/main",
            "GITHUB_RUN_ID": name,
            "GITHUB_STEP_SUMMARY": self.temporary / "summary",
            "GITHUB_WORKSPACE": os.getcwd(),
            "RUNNER_TEMP": self.temporary,
            "PIP_FIND_LINKS": folder / "wheels",
            "PIP_NO_INDEX": "1",
            "PIP_CONFIG_FILE": os.devnull,
        }
        self.is_cancelled, self.abandoned = False, None

    def use(self, before_tests=lambda: None, cancel_at=None, **inputs):
        """Returns whether no step failed."""
        self.values, self.is_well, self.log = defaultdict(str, self.context), True, ""
        for name, each in ACTION["inputs"].items():
            self.values[f"inputs.{name}"] = self._filled(inputs.get(name, each["default"]))
        for step in ACTION["runs"]["steps"]:
            condition = step.get("if", "${{ True }}").strip()[3:-2]
            if self._value(condition if "()" in condition else f"success() && {condition}"):
                if step.get("id") == "test":
                    before_tests()
                if "run" in step:
                    self._run(step, cancel_at if step.get("id") == "test" else None)
                else:
                    self._use_cache(step["uses"], *map(self._filled, step["with"].values()))
        print(self.log)
        return self.is_well

    def _run(self, step, cancel_at):
        script, log = self.temporary / "script", self.temporary / "log"
        script.write_text(step["run"])
        for name in ("GITHUB_ENV", "GITHUB_OUTPUT"):
            (self.temporary / name).write_text("")
        own = {name: self._filled(value) for name, value in step["env"].items()}
        with log.open("w") as file:
            command, environment = step["shell"].format(script).split(), self.environment | own
            process = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
        while cancel_at and not cancel_at.exists() and process.poll() is None:
            time.sleep(0.02)
        if cancel_at:  # in a container, the runner ends only its `docker exec`
            self.is_cancelled, self.abandoned = True, process
        else:
            self.is_well &= process.wait() == 0
        self.log += log.read_text()
        self.environment |= self._written("GITHUB_ENV")
        for name, value in self._written("GITHUB_OUTPUT").items():
            self.values[f"steps.{step.get('id')}.outputs.{name}"] = value

    def _written(self, name):
        text = (self.temporary / name).read_text()
        found = re.findall(r"(\w+)(?:=(.*)|<<(\w+)\n((?s:.*?))\n\3)", text)
        return {name: short or long for name, short, _, long in found}

    def _use_cache(self, action, path, key, restore_keys=""):
        if "/save@" in action:
            shutil.copytree(path, self.cache / key)
        elif found := [e for each in restore_keys.split() for e in self.cache.glob(f"{each}*")]:
            shutil.copytree(found[0], path, dirs_exist_ok=True)

    def _filled(self, text):
        return re.sub(r"\$\{\{(.*?)\}\}", lambda found: str(self._value(found[1])), str(text))

    def _value(self, expression):
        python = re.sub(r"\b(?:steps|inputs|github)\.[\w.-]+", r"values['\g<0>']", expression)
        for old, new in (("&&", " and "), (r"\|\|", " or "), ("!(?!=)", " not ")):
            python = re.sub(old, new, python)
        names = {
            "always": lambda: True,
            "cancelled": lambda: self.is_cancelled,
            "success": lambda: self.is_well and not self.is_cancelled,
            "toJSON": json.dumps,
        }
        return eval(f"({python})", {**names, "matrix": None, "values": self.values})


@pytest.fixture
def pull_request(checkout, api, tmp_path):
    def job(base, head, **options):
        api.head = head
        details = {"number": 7, "base": {"sha": base}, "head": {"sha": head}}
        return Job(tmp_path, "2", "pull_request", {"pull_request": details}, **options)

    api.add_comment(EARLIER)
    return job


def test_a_cancelled_recording_is_kept_and_tests_never_meet_the_token(
    checkout, arithmetic, api, pull_request, tmp_path
):
    reached = tmp_path / "reached"
    waiting = f"""\
        import os, time
        def test_waits():
            if not os.path.exists("{reached}"):
                os.mkdir("{reached}")
                time.sleep(600)
        """
    base = checkout.commit({**arithmetic, "tests/test_waits.py": waiting})
    lend(
        tmp_path / "wheels",
        [*PROJECT["build-system"]["requires"], *PROJECT["project"]["dependencies"]],
    )
    push = Job(tmp_path, "1", "push", {"repository": {"default_branch": "main"}})
    push.use(cancel_at=reached)
    assert push.abandoned.wait() == 130

    def before_tests():
        assert "FastCI passed" not in api.comments[0]["body"]
        ours = f"{job.temporary}/fastci-environment/bin/python"
        listed = psutil.process_iter(["cmdline"])
        (poster,) = (each for each in listed if ours in (each.info["cmdline"] or ()))
        assert TOKEN not in str(poster.as_dict(["environ"]))

    job = pull_request(base, checkout.commit({"tests/test_meddles.py": MEDDLING}))
    job.environment["FASTCI_INSTALLED"] = push.environment["FASTCI_INSTALLED"]  # once is enough
    assert job.use(before_tests)
    assert "FastCI passed: 2 passed, 2 unaffected" in api.comments[0]["body"]
    assert "FROM_A_TEST" not in job.environment
    assert not psutil.pid_exists(int((job.temporary / "stray").read_text()))

    assert job.use(name="again", reports=f"{job.temporary}/fastci-*/report.json")
    assert ("gets no token" in job.log, len(api.comments)) == (True, 1)
    seen = (job.temporary / "seen").read_text()
    assert ("FASTCI_INPUT_POSTER" in seen, TOKEN in seen) == (True, False)


def test_a_failed_install_takes_the_earlier_verdict_off_show(api, pull_request, tmp_path):
    ignored = shutil.ignore_patterns("injected", "__pycache__")
    shutil.copytree(ROOT / "fastci_action", tmp_path / "action/fastci_action", ignore=ignored)
    (tmp_path / "action/fastci_action/action/install.sh").write_text("exit 1")
    api.comments.clear()
    for login in [None, *["someone"] * 100, "github-actions[bot]"]:
        api.add_comment(EARLIER, login)
    job = pull_request("", "1" * 40, action=tmp_path / "action")
    assert not job.use(comment="false")
    api.head = "2" * 40
    assert not job.use()
    assert "PATCH" not in api.methods

    api.head = "1" * 40
    assert not job.use(python=sys.executable)
    *others, ours = (comment["body"] for comment in api.comments)
    assert set(others) == {EARLIER}
    assert ("FastCI failed" in ours, "passed" in ours) == (True, False)

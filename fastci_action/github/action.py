"""The steps of action.yml: `python -m fastci_action.github.action STEP`.

Inputs arrive as FASTCI_INPUT_* variables. Only `comment` is given the token.
"""

import json
import os
import platform
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from pathlib import Path
from secrets import token_hex

import msgspec

import cluster_model
from fastci_action.cli import exit_status
from fastci_action.commands.record import record_and_show
from fastci_action.commands.run import run_and_show
from fastci_action.errors import UserError
from fastci_action.evidence.store import FORMAT
from fastci_action.github.comments import WORKFLOW_LOGIN, Destination, publish
from fastci_action.github.events import Job, job_for
from fastci_action.project import interpreter
from fastci_action.project.context import Project
from fastci_action.project.environment import project_environment
from fastci_action.project.settings import Settings, load_settings
from fastci_action.report.files import ids_for_real_gpus, read_report, write_report
from fastci_action.report.markdown import render
from fastci_action.report.model import Report


def prepare() -> int:
    """Names the cache entry and the folder that belong to this suite."""
    _job()
    settings = _settings()
    python = interpreter.find_python(settings.python)
    version = interpreter.inspect(python, project_environment(), Path.cwd(), ()).version
    folder = os.path.relpath(Path.cwd(), os.environ["GITHUB_WORKSPACE"])
    suite = [_input("NAME"), folder, settings.pytest_args, settings.cluster, settings.gpus, version]
    suite += [settings.launcher]
    name = f"fastci-{FORMAT}-{blake2b(json.dumps(suite).encode(), digest_size=8).hexdigest()}"
    _set_outputs(key=name, folder=os.path.join(os.environ["RUNNER_TEMP"], name))
    if settings.cluster != "off":
        with suppress(cluster_model.SimulationUnavailable):  # the next step says why
            devices, key = cluster_model.cache_entry(python, project_environment())
            # A binary also depends on the system's C++ library.
            system = "".join(platform.libc_ver())
            _set_outputs(devices=str(devices), devices_key=f"fastci-{key}-{system}")
    return 0


def test() -> int:
    job, folder = _job(), Path(_input("FOLDER"))
    settings = msgspec.structs.replace(_settings(), store=str(folder / "store"))
    if job.kind == "record":
        with _commands_stopped():
            status = record_and_show(settings, job.is_full)
        _set_outputs(recorded="true", verdict="failed" if status else "passed")
        if _input("DEVICES") and Path(_input("DEVICES")).is_dir():
            _set_outputs(simulated="true")
        return status

    if job.kind == "verify":
        settings = msgspec.structs.replace(settings, prune=False, reduce=False)
    file = folder / "report.json"
    with _commands_stopped():
        try:
            with Project(settings) as project:
                status = run_and_show(project, _base(project, job), file)
        except UserError as error:  # reported, or an earlier pass would stay on show
            print(f"fastci: {error}", file=sys.stderr)
            errors = (f"FastCI could not run the tests:\n{error}",)
            write_report(
                Report(verdict="failed", base="", head="", errors=errors, tests=()), file, None
            )
            status = 2
    report = read_report(file)
    with open(os.environ["GITHUB_STEP_SUMMARY"], "a", encoding="utf-8") as summary:
        summary.write(render(msgspec.structs.replace(report, name=_input("NAME"))))
    _set_outputs(
        verdict=report.verdict, report=str(file), needs_gpu=ids_for_real_gpus(report).strip()
    )
    return status


def comment() -> int:
    """A failure to post never changes the verdict, and the summary has the report."""
    job = _job()
    assert job.pull_request
    author = _input("COMMENT_AUTHOR") or WORKFLOW_LOGIN
    destination = Destination(job.pull_request, _input("NAME"), author, job.head)
    try:
        print(publish(read_report(Path(_input("REPORT"))), destination))
    except UserError as error:
        text = str(error).replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
        print(f"::warning title=FastCI::{text}")
    return 0


def _base(project: Project, job: Job) -> str:
    repository = project.repository
    parents = repository.parents()
    # A pull request is checked out as a trial merge, whose first parent is the newest base.
    base = parents[0] if job.head and parents[1:] == [job.head] else job.base
    if not repository.shares_history_with(base):
        repository.fetch_with_parents(repository.head)
    if repository.shares_history_with(base):
        return base
    project.notes.append(
        "The base is not in this clone, so tests were selected by what changed since the "
        "evidence, and there is no patch coverage. Give actions/checkout `fetch-depth: 0`."
    )
    return "HEAD"


def _job() -> Job:
    payload = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())
    return job_for(os.environ["GITHUB_EVENT_NAME"], payload, os.environ["GITHUB_REF"])


def _settings() -> Settings:
    cluster, gpus = _input("CLUSTER"), _input("GPUS")
    if cluster not in ("", "auto", "sim", "off"):
        raise UserError(f"the input cluster is {cluster!r}; it takes auto, sim or off")
    if gpus and not gpus.isdecimal():
        raise UserError(f"the input gpus is {gpus!r}; it takes a whole number")
    try:
        pytest_args = shlex.split(_input("PYTEST_ARGS"))
    except ValueError as error:
        raise UserError(
            f"the input pytest-args is not quoted as a shell would have it: {error}"
        ) from error
    given = Namespace(
        python=_input("PYTHON") or None,
        passed_on=pytest_args,
        launcher=_input("LAUNCHER") or None,
        cluster=cluster or None,
        gpus=int(gpus) if gpus else None,
    )
    return load_settings(Path.cwd(), given)


def _input(name: str) -> str:
    return os.environ.get(f"FASTCI_INPUT_{name}", "").strip()


def _set_outputs(**outputs: str) -> None:
    with open(os.environ["GITHUB_OUTPUT"], "a", encoding="utf-8") as file:
        for name, value in outputs.items():
            delimiter = token_hex(16)
            file.write(f"{name}<<{delimiter}\n{value}\n{delimiter}\n")


@contextmanager
def _commands_stopped() -> Iterator[None]:
    """So that a test's name or output cannot issue a workflow command."""
    token = token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    except UserError as error:
        print(f"fastci: {error}", flush=True)
        raise SystemExit(2) from error
    finally:
        print(f"::{token}::", flush=True)


if __name__ == "__main__":
    sys.exit(exit_status({"prepare": prepare, "test": test, "comment": comment}[sys.argv[1]]))

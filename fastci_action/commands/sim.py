"""`fastci sim`: any command on the simulated cluster."""

import shutil
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import cluster_model
from fastci_action.errors import UserError
from fastci_action.execute.activity import Activity
from fastci_action.execute.cleanup import watchdog
from fastci_action.project.environment import injected, project_environment
from fastci_action.project.interpreter import find_python
from fastci_action.project.settings import load_settings
from fastci_action.report.files import write_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--gpus", type=int, default=8, metavar="N", help="how many (default: 8)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report as JSON")


def main(arguments: Namespace) -> int:
    command = arguments.passed_on
    if not command:
        raise UserError("name the command after --, as in: fastci sim -- torchrun train.py")
    program = shutil.which(command[0])
    if not program:
        raise UserError(f"there is no command {command[0]!r}; is its environment activated?")
    environment, fork_ranks = project_environment(), load_settings(Path.cwd()).fork_ranks
    try:
        # A launcher such as torchrun sits beside the interpreter that it runs in.
        python = shutil.which("python", path=Path(program).parent) or find_python(None)
        cluster_model.prepare(python, environment)
        with cluster_model.Cluster(arguments.gpus, Path.cwd(), fork_ranks=fork_ranks) as cluster:
            environment = injected(environment, cluster_model.DEVICES_PATH) | cluster.environment
            status = _wait_for(command, environment, cluster.folder)
            activity = Activity.of(cluster.events())
    except cluster_model.SimulationUnavailable as error:
        raise UserError(str(error)) from error

    for found in activity.diagnoses:
        print(f"fastci: {found.kind} at {found.location}: {found.message}", file=sys.stderr)
    print(f"fastci: {activity.communication}", file=sys.stderr)
    if arguments.json:
        result = {"diagnoses": activity.diagnoses, "communication": activity.communication}
        write_json(arguments.json, {"format": 1, "command_status": status, **result})
    return int(bool(status or activity.diagnoses))


def _wait_for(command: list[str], environment: dict[str, str], folder: Path) -> int:
    with subprocess.Popen(command, env=environment) as process, watchdog(process.pid, [folder]):
        try:
            return process.wait()
        except KeyboardInterrupt:
            process.terminate()  # not killed: a launcher has ranks to stop
            process.wait()
            raise

"""`fastci sim`: any command on the simulated cluster."""

import os
import shutil
import signal
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path

import cluster_model
from fastci_action.commands import options
from fastci_action.errors import UserError
from fastci_action.execute.activity import Activity
from fastci_action.execute.cleanup import stop_tree, watchdog
from fastci_action.project.environment import injected, project_environment
from fastci_action.project.interpreter import find_python
from fastci_action.project.settings import load_settings
from fastci_action.report.diagnosis import describe
from fastci_action.report.files import write_json
from fastci_action.support.text import printable

_NAMES = {
    "uninitialised": "uninitialised memory",
    "lost-update": "a lost update",
    "out-of-bounds": "an access out of bounds",
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpus", type=int, default=8, metavar="N", help="how many (default: 8)")
    options.add_gpu_model(parser)
    add("--json", type=Path, metavar="FILE", help="write the report as JSON")
    add("--python", metavar="PATH", help="the project's interpreter, whose commands come first")
    add("--topology", metavar="NAME", help="a preset or a file (default: dgx-a100)")
    add("--trees", action="store_true", help="move collectives along ForestColl's trees")
    add(
        "--stall-timeout",
        type=float,
        default=cluster_model.STALL_TIMEOUT,
        metavar="SECONDS",
        help="end a job that has been stalled for this long (default: %(default)g)",
    )
    add(
        "--inject",
        action="append",
        default=[],
        metavar="FAULT",
        help="kill, kill-node, hang, slow-gpu, slow-nic or cut-link, as in kill:rank=1,step=5",
    )
    add(
        "--spares",
        type=int,
        default=0,
        metavar="N",
        help="spare nodes: one replaces a faulty node, and the command runs again",
    )


def main(arguments: Namespace) -> int:
    command = arguments.passed_on
    if not command:
        raise UserError("name the command after --, as in: fastci sim -- torchrun train.py")
    python = arguments.python and find_python(arguments.python)
    program = _program(command[0], python)
    # A launcher such as torchrun sits beside the interpreter that it runs in.
    beside = shutil.which("python", path=Path(program).parent)
    environment = project_environment()
    try:
        with _cluster(arguments) as cluster:
            cluster_model.prepare(python or beside or find_python(None), environment)
            environment = _simulating(environment, cluster)
            if python:
                environment["PATH"] = os.pathsep.join(
                    [str(Path(python).parent), environment["PATH"]]
                )
            status, restarts = _run([program, *command[1:]], environment, cluster, arguments.spares)
            events, misses = cluster.events(), cluster.misses()
    except cluster_model.SimulationUnavailable as error:
        raise UserError(str(error)) from error

    activity = Activity.of(events)
    if misses:
        _say(misses)
    _say(str(activity.communication))
    if activity.libraries:
        _say(f"stand-ins took the place of {', '.join(activity.libraries)}")
    if traffic := cluster.tree_traffic():
        _say(f"{sum(traffic.values()):,} bytes moved along {len(traffic)} edges of trees")
    if arguments.json:
        report = {
            "format": 1,
            "command_status": status,
            "diagnoses": [each.diagnosis for each in _faults(events)],
            "communication": activity.communication,
            "restarts": restarts,
        }
        write_json(arguments.json, report)
    found = [
        each for each in _faults(events) if not each.injected and (status or not each.survivable)
    ]
    _say(printable(_verdict(Path(program).name, status, found, has_misses=bool(misses))))
    return int(bool(status or found or misses))


def _program(name: str, python: str | None) -> str:
    if python and name in ("python", "python3"):
        return python
    program = (python and shutil.which(name, path=Path(python).parent)) or shutil.which(name)
    if not program:
        raise UserError(
            f"there is no command {name!r}. Activate its environment, or name that environment's "
            "Python with --python."
        )
    return program


def _verdict(program: str, status: int, faults: list[cluster_model.Fault], has_misses: bool) -> str:
    ending = f"exited with status {status}"
    if status < 0:
        ending = f"was ended by signal {-status} ({signal.strsignal(-status)})"
    if faults:
        first = faults[0].diagnosis
        name = _NAMES.get(first.kind, f"a {first.kind}")
        cause = name + f" at {first.location}" * bool(first.location)
        return f"the command failed with {cause}; {program} {ending}"
    if status:
        return f"the command failed: {program} {ending}"
    if has_misses:
        return f"the command failed to meet an injected fault; {program} {ending}"
    return "the command passed on simulated GPUs"


def _cluster(arguments: Namespace) -> cluster_model.Cluster:
    settings = load_settings(Path.cwd())
    return cluster_model.Cluster(
        arguments.gpus,
        Path.cwd(),
        fork_ranks=settings.fork_ranks,
        check_training=settings.check_training,
        stand_ins=settings.stand_ins,
        gpu_model=arguments.gpu_model or settings.gpu_model,
        stall_timeout=arguments.stall_timeout,
        topology=arguments.topology,
        trees=arguments.trees,
        inject=arguments.inject,
        spares=arguments.spares,
    )


def _simulating(environment: dict[str, str], cluster: cluster_model.Cluster) -> dict[str, str]:
    plugins = ",".join(
        filter(None, [environment.get("PYTEST_PLUGINS"), cluster_model.PYTEST_PLUGIN])
    )
    own = cluster.environment | {"PYTEST_PLUGINS": plugins}
    return injected(environment, cluster_model.DEVICES_PATH) | own


def _run(
    command: list[str], environment: dict[str, str], cluster: cluster_model.Cluster, spares: int
) -> tuple[int, list[Mapping[str, str]]]:
    """The last exit status and, for each restart, the spare for each isolated node."""
    restarts: list[Mapping[str, str]] = []
    told: list[cluster_model.Fault] = []
    while True:
        status = _wait_for(command, environment, cluster.folder)
        faults = _faults(cluster.events())
        for fault in (each for each in faults if each not in told):
            _say(describe(fault.diagnosis))
        told = faults
        decision = cluster.recover() if status and spares else None
        if decision:
            _say(printable(decision.message))
        if not decision or not decision.replaced:
            return status, restarts
        restarts.append(decision.replaced)


def _faults(events: list[cluster_model.Event]) -> list[cluster_model.Fault]:
    """Those that stopped a job come first."""
    findings = (each for each in events if isinstance(each, cluster_model.Finding))
    return [
        *(each for each in events if isinstance(each, cluster_model.Fault)),
        *(cluster_model.Fault(f.session, f.at, f.diagnosis) for f in findings if not f.needs_base),
    ]


def _say(text: str) -> None:
    print(f"fastci: {text}", file=sys.stderr)


def _wait_for(command: list[str], environment: dict[str, str], folder: Path) -> int:
    with subprocess.Popen(command, env=environment) as process, watchdog(process.pid, [folder]):
        try:
            return process.wait()
        except KeyboardInterrupt:
            stop_tree(process)
            raise

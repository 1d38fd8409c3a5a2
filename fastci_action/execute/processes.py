"""The processes of one batch: a pytest that is started, or forks of its checkpoint."""

import json
import signal
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import cluster_model
from fastci_action.execute import cleanup
from fastci_action.execute.channel import Channel, ForkOrder
from fastci_action.execute.options import Tracing
from fastci_action.project.context import Project
from fastci_action.project.environment import injected


@dataclass(frozen=True)
class Launch:
    """What is fixed once pytest has started."""

    simulated: bool
    tracing: Tracing
    variables: Mapping[str, str]
    hastens: bool
    shuffles: bool
    starts: int  # that a launcher's ranks share, or 0 for one each


class NewPytest(ExitStack):
    """Closing it stops them."""

    def __init__(
        self,
        project: Project,
        launch: Launch,
        logs: Path,
        hub: cluster_model.Cluster | None,
        variables: Mapping[str, str],
    ) -> None:
        super().__init__()
        (logs / "changed.json").write_text(json.dumps(launch.tracing.changed))
        environment = {
            **variables,
            **injected(project.environment, cluster_model.DEVICES_PATH),
            "FASTCI_LOGS": str(logs),
            "FASTCI_TRACING": launch.tracing.depth,
            **({"FASTCI_HASTEN": "1"} if launch.hastens else {}),
            "FASTCI_ROOT": str(project.root),
            "FASTCI_COPIES": json.dumps(project.interpreter.copies),
            **(hub.environment if hub and launch.simulated else {}),
            **(hub.environment_without_gpus if hub and not launch.simulated else {}),
            **({"FASTCI_LAUNCHER": "parent"} if project.suite.launcher else {}),
            **({"FASTCI_STARTS": str(launch.starts)} if launch.starts else {}),
            **launch.variables,
        }
        plugins = ["_fastci.plugin.hooks", *[cluster_model.PYTEST_PLUGIN] * launch.simulated]
        pytest = [*project.python_command, "-m", "pytest", "--color=no"]
        pytest += [word for plugin in plugins for word in ("-p", plugin)]
        with (logs / "output").open("ab") as output:
            self._process = subprocess.Popen(
                [*pytest, *project.suite.pytest_args],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        folders = [logs.parent, hub.folder] if hub else [logs.parent]
        self.enter_context(cleanup.watchdog(-self._process.pid, folders))
        self.callback(cleanup.stop_strays, logs)
        self.callback(cleanup.stop_group, self._process)

    @property
    def status(self) -> int | None:
        return self._process.poll()


class ForkedPytest(ExitStack):
    """Closing it stops them, and leaves the checkpoint."""

    def __init__(self, channel: Channel, logs: Path, order: ForkOrder) -> None:
        super().__init__()
        self._channel, self._ranks = channel, channel.ranks_to_fork
        channel.fork(order)
        for pid in channel.forks.values():
            self.enter_context(cleanup.watchdog(-pid, [logs.parent]))
        self.callback(cleanup.stop_strays, logs)
        self.callback(self._stop)

    @property
    def status(self) -> int | None:
        """As torchrun does, it gives up on the other ranks once one has failed."""
        statuses = self._channel.statuses.values()
        if not self._channel.ranks_to_fork:
            return -signal.SIGKILL
        return next(filter(None, statuses), 0 if len(statuses) == self._ranks else None)

    def _stop(self) -> None:
        channel = self._channel
        has_ended = len(channel.statuses) == self._ranks
        cleanup.stop_groups(channel.forks.values(), has_ended, lambda: channel.serve(0))
        channel.wait_for(channel.statuses)

"""The step before the tests: it names the cache entries and the artifacts to fetch."""

import os
import platform
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

import cluster_model
from fastci_action.action import artifacts, cache, inputs, outputs
from fastci_action.action.artifacts import Artifacts
from fastci_action.action.events import current_job, is_relayed
from fastci_action.action.suite import input_text, suite_name
from fastci_action.evidence.store import FORMAT
from fastci_action.project import interpreter
from fastci_action.project.environment import project_environment
from fastci_action.publish import workflow
from fastci_action.report.files import write_json
from fastci_action.shards.model import Shard
from fastci_action.support.redaction import masked_arguments

_UNFINISHED = "The step was cancelled or killed before it had a result."


def prepare() -> int:
    """Leaves a failed report, which stands unless `test` gets to replace it."""
    temporary, name = Path(os.environ["RUNNER_TEMP"]), inputs.name_digest()
    folder = (
        temporary / "published" / name if input_text("reports") else temporary / f"fastci-{name}"
    )
    has_report = (is_relayed() or current_job().kind != "record") and inputs.shard() != "plan"
    try:
        inputs.check_comment()
        if inputs.shard() == "merge":
            Artifacts(folder).ask_for("shard-*")
        elif not input_text("reports"):
            folder = _prepare_suite(temporary, name)
    except Exception as error:
        if not has_report:
            raise
        outputs.show(outputs.failure_for(error), folder)
        return 2
    workflow.set_outputs(folder=folder)
    if has_report:
        write_json(
            folder / artifacts.REPORT, replace(outputs.failure(_UNFINISHED), name=suite_name())
        )
        workflow.set_outputs(report=folder / artifacts.REPORT, verdict="failed", standing="failed")
    return 0


def _prepare_suite(temporary: Path, name: str) -> Path:
    """Names its cache entries and its artifacts, and returns its folder."""
    settings = inputs.settings()
    python = interpreter.find_python(settings.python)
    version = interpreter.inspect(python, project_environment(), Path.cwd(), ()).version
    folder = os.path.relpath(Path.cwd(), os.environ["GITHUB_WORKSPACE"])
    cluster = settings.cluster, settings.gpus, settings.topology
    # Forks can list the keys, and a hash confirms a guess.
    words = masked_arguments([*settings.launcher.split(), "--", *settings.pytest_args])
    key = f"fastci-{FORMAT}-{inputs.digest(name, folder, words, version, cluster)}"
    ancestors = cache.nearest_ancestors(current_job())
    workflow.set_outputs(key=key, restore_keys=cache.restore_keys(key, ancestors))
    if isinstance(inputs.shard(), Shard):
        Artifacts(temporary / key).ask_for("plan")
    if settings.cluster != "off":
        with suppress(cluster_model.SimulationUnavailable):  # the next step says why
            devices, identity = cluster_model.cache_entry(python, project_environment())
            # A binary also depends on the system's C++ library.
            system = "".join(platform.libc_ver())
            workflow.set_outputs(devices=devices, devices_key=f"fastci-{identity}-{system}")
    return temporary / key

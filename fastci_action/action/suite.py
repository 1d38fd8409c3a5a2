"""Which suite this step tests, and so which comment it keeps.

It imports only the standard library, since it is also needed when FastCI could not be installed.
"""

import json
import os

from fastci_action.publish.origin import current_origin, event_name
from fastci_action.publish.thread import WORKFLOW_LOGIN, Thread


def current_thread() -> Thread | None:
    """None if this step posts nothing."""
    origin = current_origin()
    is_refused = event_name() == "workflow_run" and not input_text("reports")
    if not origin or is_refused or input_text("shard").lower() not in ("", "merge"):
        return None
    place = (os.environ.get(f"GITHUB_{each}", "") for each in ("WORKFLOW", "JOB", "ACTION"))
    step = "\n".join(place) if event_name() == "pull_request" else ""
    return Thread(origin, suite_name(), input_text("comment-author") or WORKFLOW_LOGIN, step)


def input_text(name: str) -> str:
    return os.environ.get(f"FASTCI_INPUT_{name.upper().replace('-', '_')}", "").strip()


def suite_name() -> str:
    """With the values of the matrix but the shard, so that its legs do not overwrite each other."""
    matrix, shard = json.loads(input_text("matrix") or "null") or {}, input_text("shard")
    values = (value for key, value in sorted(matrix.items()) if not (shard and key == "shard"))
    legs = (each if isinstance(each, str) else json.dumps(each) for each in values)
    return ", ".join(filter(None, [input_text("name"), *(leg for leg in legs if leg != shard)]))

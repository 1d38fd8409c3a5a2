"""Which comment this step keeps, and on which pull request.

It imports only the standard library, since it is also needed when FastCI could not be installed.
"""

import json
import os
from dataclasses import dataclass
from hashlib import blake2b

from fastci_action.github.events import Origin, current_origin, event_name

WORKFLOW_LOGIN = "github-actions[bot]"


@dataclass(frozen=True)
class Thread:
    origin: Origin
    suite: str
    author: str = WORKFLOW_LOGIN

    @property
    def marker(self) -> str:
        return f"<!-- fastci {blake2b(self.suite.encode(), digest_size=6).hexdigest()} -->"

    def without_result(self, headline: str, advice: str) -> str:
        """What replaces the verdict on an earlier commit."""
        names = "GITHUB_SERVER_URL", "GITHUB_REPOSITORY", "GITHUB_RUN_ID"
        server, repository, run = (os.environ.get(name) for name in names)
        link = f" [The run]({server}/{repository}/actions/runs/{run})" if server and run else ""
        return f"### {headline}\n\nThere is no result for {self.origin.head}. {advice}{link}\n"


def current_thread() -> Thread | None:
    """None if this step posts nothing."""
    origin = current_origin()
    is_refused = event_name() == "workflow_run" and not input_text("reports")
    if not origin or is_refused or input_text("shard").lower() not in ("", "merge"):
        return None
    return Thread(origin, suite_name(), input_text("comment-author") or WORKFLOW_LOGIN)


def input_text(name: str) -> str:
    return os.environ.get(f"FASTCI_INPUT_{name.upper().replace('-', '_')}", "").strip()


def suite_name() -> str:
    """With the values of the matrix but the shard, so that its legs do not overwrite each other."""
    matrix, shard = (
        sorted((json.loads(input_text("matrix") or "null") or {}).items()),
        input_text("shard"),
    )
    values = (value for key, value in matrix if not (shard and key == "shard"))
    legs = (each if isinstance(each, str) else json.dumps(each) for each in values)
    return ", ".join(filter(None, [input_text("name"), *(leg for leg in legs if leg != shard)]))

"""Which comment is kept up to date, and on which pull request.

It imports only the standard library, since it is also needed when FastCI could not be installed.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import blake2b

from fastci_action.publish.origin import Origin

WORKFLOW_LOGIN = "github-actions[bot]"
_WRITER = re.compile(r"<!-- (\w+) at (\w+) -->")


@dataclass(frozen=True)
class Thread:
    origin: Origin
    suite: str
    author: str = WORKFLOW_LOGIN
    step: str = ""  # in its workflow and job. Two that were given no name must not share a comment.

    def body(self, text: str) -> str:
        writer = f"<!-- {_digest(self.step)} at {self.origin.head} -->\n" if self.step else ""
        return f"{self._marker}{writer}{text}"

    def own(self, bodies: Mapping[int, str]) -> list[int]:
        """Of the author's comments, by id: the one to write to, and then any duplicates.

        A step takes over another's, as after a job was renamed, unless that is of this commit.
        """
        ours, free = [], []
        for number, body in bodies.items():
            if body.startswith(self._marker):
                writer = _WRITER.match(body, len(self._marker))
                if not (self.step and writer) or writer[1] == _digest(self.step):
                    ours.append(number)
                elif writer[2] != self.origin.head:
                    free.append(number)
        return ours or free[:1]

    @property
    def _marker(self) -> str:
        return f"<!-- fastci {_digest(self.suite)} -->\n"

    def without_result(self, headline: str, advice: str) -> str:
        """What replaces the verdict on an earlier commit."""
        names = "GITHUB_SERVER_URL", "GITHUB_REPOSITORY", "GITHUB_RUN_ID"
        server, repository, run = (os.environ.get(name) for name in names)
        link = f" [The run]({server}/{repository}/actions/runs/{run})" if server and run else ""
        return f"### {headline}\n\nThere is no result for {self.origin.head}. {advice}{link}\n"


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=6).hexdigest()

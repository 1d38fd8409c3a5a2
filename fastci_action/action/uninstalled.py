"""Takes an earlier verdict off show when FastCI could not be installed, so without PyGithub."""

import json
import os
from collections.abc import Iterator
from itertools import count
from typing import Any
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from fastci_action.action.suite import current_thread
from fastci_action.publish.thread import Thread

_PAGE = 100
_TIMEOUT_SECONDS = 15


def main() -> None:
    thread = current_thread()
    if not thread or not (number := _pull_request_at_head(thread)):
        return
    text = thread.without_result("❌ FastCI failed", "FastCI could not be installed.")
    authored = (c for c in _comments(number) if (c["user"] or {}).get("login") == thread.author)
    for comment in thread.own({each["id"]: each["body"] for each in authored}):
        _request("PATCH", f"issues/comments/{comment}", body=thread.body(text))


def _pull_request_at_head(thread: Thread) -> int | None:
    origin = thread.origin
    if origin.pull_request:
        pulls = [_request("GET", f"pulls/{origin.pull_request}")]
    else:
        listed = _request("GET", f"pulls?{urlencode({'state': 'open', 'head': origin.label})}")
        pulls = [
            p for p in listed if (p["head"]["repo"] or {}).get("full_name") == origin.repository
        ]
    numbers = [each["number"] for each in pulls if each["head"]["sha"] == origin.head]
    return numbers[0] if len(numbers) == 1 else None


def _comments(number: int) -> Iterator[Any]:
    for page in count(1):
        listed = _request("GET", f"issues/{number}/comments?per_page={_PAGE}&page={page}")
        yield from listed
        if len(listed) < _PAGE:
            return


def _request(method: str, path: str, **fields: str) -> Any:
    url = f"{os.environ['GITHUB_API_URL']}/repos/{os.environ['GITHUB_REPOSITORY']}/{path}"
    data = json.dumps(fields).encode() if fields else None
    request = Request(url, data, {"Content-Type": "application/json"}, method=method)
    request.add_unredirected_header("Authorization", f"Bearer {os.environ['GITHUB_TOKEN']}")
    with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
        return json.load(response)


if __name__ == "__main__":
    main()

"""What the comment's and the page's templates share."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import jinja2

from c4 import wait_graph
from fastci_action.report import wording
from fastci_action.report.sections import file_and_line

_LONGEST_PATH = 500


def template(name: str, **filters: Callable[..., object]) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        autoescape=".html" in name,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(filters)
    environment.globals.update(say=wording, link=link, run_link=run_link, wait_graph=wait_graph)
    return environment.get_template(name)


def link(commit: str, location: str, last: int = 0) -> str:
    """Empty outside GitHub. A report may be an outsider's, so it cannot leave the repository."""
    path, line = file_and_line(location)
    if not re.fullmatch("[0-9a-f]{40,64}", commit) or {"", ".", ".."} & set(path.split("/")):
        return ""
    if len(quote(path)) > _LONGEST_PATH:
        return ""
    lines = f"#L{line}" + f"-L{last}" * (last > line) if line else ""
    return _in_repository(f"blob/{commit}/{quote(path)}{lines}")


def run_link() -> str:
    run = os.environ.get("GITHUB_RUN_ID")
    return _in_repository(f"actions/runs/{run}") if run else ""


def _in_repository(tail: str) -> str:
    server, repository = os.environ.get("GITHUB_SERVER_URL"), os.environ.get("GITHUB_REPOSITORY")
    return f"{server}/{repository}/{tail}" if server and repository else ""

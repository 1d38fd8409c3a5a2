"""Takes the floor on coverage away from pytest-cov, which sees only the tests that run."""

from __future__ import annotations

import os
import sys
from typing import Any

from _fastci.trace import arcs
from _fastci.trace.recorder import current as recorder

# The settings that decide what counts, each with its attribute.
_COUNTING = {
    "run:source": "source",
    "run:source_dirs": "source_dirs",
    "run:source_pkgs": "source_pkgs",
    "run:include": "run_include",
    "run:omit": "run_omit",
    "report:include": "report_include",
    "report:omit": "report_omit",
    "report:include_namespace_packages": "include_namespace_packages",
    "report:exclude_lines": "exclude_list",
    "report:partial_branches": "partial_list",
    "report:partial_branches_always": "partial_always_list",
}
_READ_BY_PYTEST = ("pyproject.toml", "setup.cfg", "tox.ini")


def take_over(options: Any, args: list[str]) -> dict[str, object] | None:
    """Returns a `PytestCov` if there is a floor, so that FastCI can apply it."""
    if not getattr(options, "cov_source", None) or options.no_cov:
        return None
    tool, given = _as_configured(options), options.cov_fail_under
    config = tool.config
    options.cov_fail_under = 0
    args.append("--cov-fail-under=0")
    if sys.version_info < (3, 12):  # there is one trace function
        options.no_cov = True
        args.append("--no-cov")
    if not (floor := config.fail_under if given is None else given):
        return None
    sees_children = (
        int(sys.modules["pytest_cov"].__version__.partition(".")[0]) < 7
        or "subprocess" in getattr(config, "patch", ())
        or "multiprocessing" in (config.concurrency or ())
        or "COVERAGE_PROCESS_START" in os.environ
    )
    if config.branch and os.environ["FASTCI_TRACING"] != "nothing":
        arcs.start(recorder, sees_children)
    precision = getattr(options, "cov_precision", None)
    return {
        "counting": {name: vars(config).get(key) or [] for name, key in _COUNTING.items()},
        "floor": floor,
        "setting": "fail_under" if given is None else "--cov-fail-under",
        "precision": config.precision if precision is None else precision,
        "branch": config.branch,
        "sees_children": sees_children,
    }


def _as_configured(options: Any) -> Any:
    """The settings decide what is recorded, so a change to their file runs every test."""
    from coverage import Coverage

    file, sources = options.cov_config, None if True in options.cov_source else options.cov_source
    tool = Coverage(data_file=None, config_file=file, source=sources, branch=options.cov_branch)
    tool.get_exclude_list()  # loads the plugins that change the settings, as covdefaults does
    for name in {file, tool.config.config_file or file, ".coveragerc.toml"}:
        path = recorder.paths.relative(name)
        if path and os.path.basename(path) not in _READ_BY_PYTEST:
            recorder.note("opened", path)
    return tool

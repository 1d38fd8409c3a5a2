"""Asks coverage.py, under the project's settings for it, which statements count."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

import coverage
from coverage.files import GlobMatcher, prep_patterns
from coverage.python import PythonFileReporter


def measure(root: str, paths: list[str], tests: list[str]) -> dict[str, Any]:
    """For each file that counts: its statements, and the lines that continue the one before."""
    tool = coverage.Coverage(data_file=None)
    tool.set_option("run:relative_files", False)
    files = {os.path.join(root, path): path for path in paths}
    results = {}
    for file in _counted(tool, files, set(tests)):
        reporter = PythonFileReporter(file, tool)
        try:
            statements = reporter.lines()
            numbers = range(1, reporter.source().count("\n") + 2)
        except (coverage.CoverageException, SyntaxError, UnicodeError):
            continue  # not Python, so it has no statements
        continued = [line for line in numbers if line not in reporter.translate_lines([line])]
        results[files[file]] = sorted(statements), continued
    return results


def floor_of(options: dict[str, Any]) -> tuple[float, bool]:
    """The least total that pytest-cov would accept, and whether child processes add to it."""
    config, given = _as_pytest_cov(options).config, options["fail_under"]
    follows = "subprocess" in config.patch or "multiprocessing" in config.concurrency
    is_started = "COVERAGE_PROCESS_START" in os.environ
    return config.fail_under if given is None else given, follows or is_started or options[
        "sees_children"
    ]


def gaps(root: str, options: dict[str, Any], ran: dict[str, list[int]]) -> dict[str, Any]:
    """For each file that pytest-cov would count: its statements and branches, and those missed."""
    tool = _as_pytest_cov(options)
    files = {os.path.join(root, path): path for path in ran}
    sources = {os.path.realpath(each) for each in tool.config.source or ()}
    has_source = bool(sources or tool.config.source_pkgs or tool.config.source_dirs)
    found = {}
    for file in _counted(tool, files, tests=set()):
        folder, lines = os.path.dirname(file), ran[files[file]]
        is_importable = folder in sources or os.path.exists(f"{folder}/__init__.py")
        if lines or (has_source and (is_importable or tool.config.include_namespace_packages)):
            with suppress(coverage.CoverageException, SyntaxError, UnicodeError):
                found[files[file]] = _gaps_in(
                    PythonFileReporter(file, tool), lines, tool.config.branch
                )
    return {"precision": tool.config.precision, "files": found}


def _gaps_in(reporter: PythonFileReporter, ran: list[int], branch: bool) -> tuple[int, list[str]]:
    """Only lines are recorded, so a branch counts as taken if both its ends ran."""
    statements = reporter.lines()
    unrun = statements - reporter.translate_lines(ran)
    exits = {line: count for line, count in reporter.exit_counts().items() if branch and count > 1}
    arcs = (arc for arc in (reporter.arcs() if exits else ()) if arc[0] in exits)
    counted = (arc for arc in arcs if arc[0] not in reporter.no_branch_lines())
    untaken = (f"{start}>{end}" for start, end in counted if start in unrun or end in unrun)
    return len(statements) + sum(exits.values()), [*map(str, unrun), *untaken]


def _as_pytest_cov(options: dict[str, Any]) -> coverage.Coverage:
    tool = coverage.Coverage(
        data_file=None,
        config_file=options["config"],
        source=options["sources"] or None,
        branch=options["branch"] or None,
    )
    tool.set_option("run:relative_files", False)
    return tool


def _counted(tool: coverage.Coverage, files: dict[str, str], tests: set[str]) -> list[str]:
    def setting(*names: str) -> list[str]:
        values: list[Any] = [tool.get_option(name) or [] for name in names]
        return [each for value in values for each in value]

    sources = setting("run:source", "run:source_pkgs", "run:source_dirs")
    included = GlobMatcher(prep_patterns(setting("run:include", "report:include")))
    omitted = GlobMatcher(prep_patterns(setting("run:omit", "report:omit")))

    def is_within(file: str, source: str) -> bool:
        if os.path.isdir(source):
            return file.startswith(os.path.realpath(source) + "/")
        return f"/{source.replace('.', '/')}/" in f"/{files[file].removesuffix('.py')}/"

    def counts(file: str) -> bool:
        if not sources and not included.pats:
            return files[file] not in tests and file.startswith(os.getcwd() + "/")
        in_source = not sources or any(is_within(file, source) for source in sources)
        return in_source and (not included.pats or included.match(file))

    return [file for file in files if counts(file) and not omitted.match(file)]

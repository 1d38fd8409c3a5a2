"""Asks coverage.py, under the project's settings for it, which statements count."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

import coverage
from coverage.files import GlobMatcher, prep_patterns
from coverage.python import PythonFileReporter
from coverage.results import analysis_from_file_reporter


def measure(root: str, paths: list[str], tests: list[str]) -> dict[str, Any]:
    """For each file that counts: its statements, and the lines that continue the one before."""
    tool = coverage.Coverage(data_file=None)
    tool.set_option("run:relative_files", False)
    # A checkout that FastCI has made in /tmp is not what `omit = /tmp/*` is meant for.
    beside = os.path.join(os.path.dirname(root), "other")
    for option in ("run:omit", "report:omit"):
        patterns: Any = tool.get_option(option) or []
        around = {p for p in patterns if p.startswith("/") and GlobMatcher([p]).match(beside)}
        tool.set_option(option, [each for each in patterns if each not in around])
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


def gaps(root: str, options: dict[str, Any], ran: dict[str, Any]) -> dict[str, Any]:
    """For each file that pytest-cov would count: its statements and branches, and those missed.

    `ran` has each file's lines and arcs.
    """
    tool = coverage.Coverage(data_file=None, config_file=False)
    for name, value in options["counting"].items():
        tool.set_option(name, value)
    files = {os.path.join(root, path): path for path in ran}
    sources = {os.path.realpath(each) for each in tool.config.source or ()}
    has_source = bool(sources or tool.config.source_pkgs or tool.config.source_dirs)
    found = {}
    for file in _counted(tool, files, tests=set()):
        folder, (lines, arcs) = os.path.dirname(file), ran[files[file]]
        is_importable = folder in sources or os.path.exists(f"{folder}/__init__.py")
        if lines or (has_source and (is_importable or tool.config.include_namespace_packages)):
            with suppress(coverage.CoverageException, SyntaxError, UnicodeError):
                reporter = PythonFileReporter(file, tool)
                found[files[file]] = _gaps_in(reporter, lines, arcs, options["branch"])
    return found


def _gaps_in(
    reporter: PythonFileReporter, lines: list[int], arcs: list[list[int]], branch: bool
) -> tuple[int, list[str]]:
    data, file = coverage.CoverageData(no_disk=True), reporter.filename
    if branch:  # an arc from nowhere says only that a line ran
        data.add_arcs({file: {*((a, b or -1) for a, b in arcs), *((-1, each) for each in lines)}})
    else:
        data.add_lines({file: lines})
    analysis = analysis_from_file_reporter(data, 0, reporter, file)
    untaken = analysis.missing_branch_arcs().items()
    missed = [*map(str, analysis.missing), *(f"{a}>{b}" for a, ends in untaken for b in ends)]
    return analysis.numbers.n_statements + analysis.numbers.n_branches, missed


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

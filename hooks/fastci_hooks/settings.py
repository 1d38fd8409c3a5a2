"""Checks [tool.fastci] in each pyproject.toml, and any other file as a topology."""

import argparse
import sys
from pathlib import Path

from fastci_action.__main__ import forget_project_paths
from fastci_action.cli import exit_status
from fastci_action.errors import UserError


def main() -> int:
    forget_project_paths()
    parser = argparse.ArgumentParser(prog="fastci-check-settings", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    files = parser.parse_args().files
    return exit_status(lambda: max(map(_status_of, files)))


def _status_of(file: Path) -> int:
    try:
        if file.name == "pyproject.toml":
            _check_settings(file)
        else:
            _check_topology(str(file))
    except UserError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


def _check_settings(file: Path) -> None:
    import tomli

    from fastci_action.project.settings import load_settings

    settings = load_settings(file.parent)
    document = tomli.loads(file.read_text(encoding="utf-8-sig"))
    tools = (f"tool.{name}" for name in document.get("tool", {}))
    for table in (*document, *tools):
        letters = "".join(filter(str.isalpha, table.lower()))
        if letters in ("fastci", "toolfastci") and table != "tool.fastci":
            raise UserError(f"[{table}] in {file} has no effect. Name it [tool.fastci].")
    if name := settings.topology:
        beside = file.parent / name
        gpus = document["tool"]["fastci"].get("gpus")  # without it, a flag may give the number
        _check_topology(str(beside) if beside.is_file() else name, gpus, f"{file}: ")


def _check_topology(name: str, gpus: int | None = None, named_in: str = "") -> None:
    from cluster_model.topology import load
    from forestcoll import TopologyError

    try:
        load(name, gpus)
    except TopologyError as error:
        raise UserError(f"{named_in}{error}") from error

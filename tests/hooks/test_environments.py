"""Folders laid out as each tool does. scripts/try-hooks has the tools themselves make them."""

import os
import shutil
from pathlib import Path

import pytest

from fastci_hooks import environments


def program(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def environment(prefix, version="3.12", marker="pyvenv.cfg"):
    program(prefix / "bin/python")
    (prefix / f"lib/python{version}/site-packages/pytest").mkdir(parents=True)
    (prefix / marker).touch()
    return prefix


@pytest.fixture
def found(tmp_path, monkeypatch):
    """The Python that tests get when pre-commit starts the hook from a shell with `variables`."""
    monkeypatch.chdir(tmp_path)
    hook = environment(tmp_path / "hook")
    monkeypatch.setattr("sys.prefix", str(hook))
    monkeypatch.setattr(environments, "find_spec", lambda _: None)

    def found(*on_path, **variables):
        path = os.pathsep.join(str(each / "bin") for each in (hook, *on_path))
        shell = {"HOME": str(tmp_path), "PATH": path, "VIRTUAL_ENV": str(hook), **variables}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", shell)
            environments.leave_own_environment()
            environments.activate_project_environment("3.12")
        prefix = Path(shutil.which("python", path=shell["PATH"])).parents[1]
        assert shell.get("VIRTUAL_ENV") == (str(prefix) if any(prefix.glob("*.cfg")) else None)
        return prefix

    return found


def test_each_kind_of_environment_comes_before_those_above_it(found, tmp_path):
    base = environment(tmp_path / "conda", marker="conda-meta")
    in_base = {"CONDA_PREFIX": str(base), "CONDA_DEFAULT_ENV": "base"}
    assert found(base, **in_base) == base

    poetry = environment(tmp_path / "cache/project-1a2b-py3.12")
    program(base / "bin/poetry", f"echo {poetry}")
    Path("poetry.lock").touch()
    assert found(base, **in_base) == poetry

    named = environment(base / "envs/train", marker="conda-meta")
    Path(".conda").mkdir()
    Path(".conda/environments.txt").write_text(f"{base}\n{named}\n")
    Path("environment.yaml").write_bytes(b'\xef\xbb\xbfname: "train" # ours\r\n')
    assert found(base, **in_base) == named

    conda = environment(base / "envs/other", marker="conda-meta")
    assert found(conda, base, CONDA_PREFIX=str(conda), CONDA_DEFAULT_ENV="other") == conda
    activated = environment(tmp_path / "elsewhere")
    assert found(activated, base) == activated

    environment(tmp_path / ".venv", version="3.10")  # not the Python that was recorded
    local = environment(tmp_path / "venv")
    assert found(activated, base) == local

    uv = environment(tmp_path / "for-uv")
    assert found(activated, UV_PROJECT_ENVIRONMENT="for-uv") == uv

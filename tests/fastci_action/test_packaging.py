import random

import pytest

from fastci_action.source.packaging import differs_only_in_description

FILES = {
    "pyproject.toml": """\
[build-system]
requires = ["hatchling"]
[project]
name = "lib"
version = "1.0"
dependencies = ["numpy"]
[project.entry-points.pytest11]
own = "lib.plugin"
[dependency-groups]
dev = ["mypy"]
[tool.black]
line-length = 88
[tool.coverage.run]
omit = ["old"]
[tool.uv]
package = true
""",
    "setup.cfg": """\
[metadata]
name = lib
version = 1.0
[options]
install_requires = numpy
packages = find:
[flake8]
max-line-length = 88
[tool:pytest]
addopts = -q
""",
    "setup.py": """\
import os
from setuptools import Extension, setup
extras = {}
extras["dev"] = ["mypy"]
flags = ["-O2"]
all_flags = flags + ["-g"]
os.environ["CC"] = "gcc"
setup(name="lib", version="1.0", extras_require=extras, ext_modules=[Extension(all_flags)])
""",
}
DESCRIPTIVE = {"1.0": "2.0", "numpy": "torch", "mypy": "ruff", "88": "100"}
ACTIVE = {
    "pyproject.toml": ["hatchling", '"lib"', "lib.plugin", "old", "package ="],
    "setup.cfg": ["= lib", "find:", "-q"],
    "setup.py": ["-O2", "-g", "gcc", '"lib"'],
}


@pytest.mark.parametrize("name", FILES)
def test_any_active_edit_counts_among_descriptive_ones(name):
    chance, old = random.Random(0), FILES[name]
    for active in ACTIVE[name]:
        new = old
        for word in chance.sample(sorted(DESCRIPTIVE), 3):
            new = new.replace(word, DESCRIPTIVE[word])
        assert differs_only_in_description(name, old.encode(), new.encode())
        new = new.replace(active, f"{active[:-2]}x{active[-2:]}")
        assert not differs_only_in_description(name, old.encode(), new.encode()), active


@pytest.mark.parametrize("name", FILES)
def test_a_file_saved_on_windows_is_the_same(name):
    saved = FILES[name].replace("\n", "\r\n").encode("utf-8-sig")
    assert differs_only_in_description(name, FILES[name].encode(), saved)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("broken", [b"[project", b"\xff\xfe[", b"tool = 1\n("])
def test_a_broken_file_counts(name, broken):
    assert not differs_only_in_description(name, FILES[name].encode(), broken)


def test_a_description_that_pytest_cannot_read_fails_the_run(checkout, arithmetic):
    checkout.record({**arithmetic, "setup.cfg": "[tool:pytest]\naddopts = -q\n"})
    checkout.edit("setup.cfg", "-q", "-q\n[flake8]\n    max-line-length = 100")
    assert checkout.run().status == 1

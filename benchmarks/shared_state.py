"""Compares `fastci run` with plain pytest on random suites whose tests share state.

Tests store what `lib.py` returns in modules, fixtures, variables and files, and later ones assert
what they find there. Each change makes one function return another small number. Further
arguments, such as `--launcher`, go to FastCI.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

STATE = """\
import functools, types
TABLE, LOG, SEEN, NESTED = {"a": 0}, [], set(), {"x": {"y": []}}
OPTIONS = types.SimpleNamespace(a=0)
class Model:
    table = {}
_CHOSEN = None
def choose(new):
    global _CHOSEN
    _CHOSEN = new
def chosen(): return _CHOSEN
@functools.cache
def cached(key): return []
def kept(items=[]): return items
"""
FIXTURES = {
    "results": "{}",
    "history": "[]",
    "config": "types.SimpleNamespace(a=0)",
    "folder": "tmp_path_factory.mktemp('shared')",
}


def of_table(name):
    """Statements that write it and expressions that read it, over a KEY and a VALUE."""
    writes = ["IT[KEY] = VALUE", "IT.setdefault(KEY, VALUE)", "IT.pop(KEY, None)"]
    writes += ["IT.update(a=VALUE, b=VALUE)", "IT[KEY] = IT.get(KEY, 0) + VALUE"]
    return _of(name, [*writes, "IT[str(VALUE)] = 1"], ["IT.get(KEY)", "len(IT)", "sorted(IT)"])


def of_list(name):
    writes = ["IT.append(VALUE)", "IT.extend([VALUE, VALUE])", "IT.clear()", "IT.insert(0, VALUE)"]
    return _of(name, writes, ["IT[-1:]", "IT[:1]", "sum(IT)", "len(IT)"])


def of_object(name):
    return _of(name, ["IT.a = VALUE", "IT.b = VALUE"], ["getattr(IT, KEY, None)"])


def _of(name, *texts):
    return [[each.replace("IT", name) for each in group] for group in texts]


KINDS = [
    *map(of_table, ["state.TABLE", "state.Model.table", "results"]),
    *map(of_list, ["state.LOG", "state.NESTED['x']['y']", "state.cached(1)", "state.kept()"]),
    *map(of_object, ["state.OPTIONS", "config"]),
    of_list("history"),
    (["state.choose(VALUE)"], ["state.chosen()"]),
    (["state.SEEN.add(VALUE)", "state.SEEN.discard(VALUE)"], ["sorted(state.SEEN)"]),
    (["os.environ[KEY] = str(VALUE)", "os.environ.pop(KEY, None)"], ["os.environ.get(KEY)"]),
    (
        ["(folder / KEY).write_text(str(VALUE))", "(folder / KEY).unlink(missing_ok=True)"],
        ["sorted((each.name, each.read_text()) for each in folder.iterdir())"],
    ),
]


def library(values):
    return "".join(f"def f{number}():\n    return {each}\n" for number, each in enumerate(values))


def namespace(source):
    exec(source, names := {})
    return SimpleNamespace(**names)


def tests_for(values, chance, folder):
    """Each statement is run as it is drawn, so that an assertion can expect what it finds."""
    names = {"state": namespace(STATE), "lib": namespace(library(values)), "folder": folder}
    names |= {"results": {}, "history": [], "config": SimpleNamespace(a=0)}
    names["os"] = SimpleNamespace(environ={})
    kinds, count = chance.sample(KINDS, chance.choice([1, 1, 2])), chance.randint(4, 12)

    def drawn(texts):
        text = chance.choice(texts).replace("KEY", repr(chance.choice("ab")))
        return re.sub("VALUE", lambda _: chance.choice(["lib.f%d()", "%d"]) % _small(chance), text)

    for number in range(count):
        body = []
        for _ in range(chance.choice([1, 1, 2, 3])):
            writes, reads = chance.choice(kinds)
            if chance.random() < (0.8 if number < 0.6 * count else 0.35):
                body.append(drawn(["", "", "", "", "if VALUE > 1: "]) + drawn(writes))
                exec(body[-1], names)
            else:
                body.append(f"assert {(read := drawn(reads))} == {eval(read, names)!r}")
        text = "\n    ".join(body)
        fixtures = ", ".join(each for each in FIXTURES if each in text)
        yield f"def test_{number}({fixtures}):\n    {text}\n"


def _small(chance):
    return chance.randrange(4)


def verdicts(seed, root, options):
    """For each change, whether pytest fails and whether FastCI does."""
    chance = random.Random(seed)
    values = [_small(chance) for _ in range(4)]
    with tempfile.TemporaryDirectory() as folder:
        tests = list(tests_for(values, chance, Path(folder)))
    fixtures = (
        f"@pytest.fixture(scope='session')\ndef {name}(tmp_path_factory): return {value}\n"
        for name, value in FIXTURES.items()
    )
    files = {
        "state.py": STATE,
        "lib.py": library(values),
        "conftest.py": "".join(["import pytest, types\n", *fixtures]),
        "test_a.py": "".join(["import os, lib, state\n", *tests[: len(tests) // 2]]),
        "test_b.py": "".join(["import os, lib, state\n", *tests[len(tests) // 2 :]]),
    }
    for name, text in files.items():
        (root / name).write_text(text)

    def fails(*command, check=False):
        return bool(subprocess.run(command, cwd=root, capture_output=True, check=check).returncode)

    for command in ("init -q", "add -A", "-c user.name=b -c user.email=b@b.invalid commit -qm b"):
        fails("git", *command.split(), check=True)
    fails("fastci", "record", "--cluster=off", "--no-reduce", *options, check=True)
    for number in sorted({int(each) for each in re.findall(r"lib\.f(\d)", "".join(tests))}):
        changed = values.copy()
        changed[number] = (values[number] + chance.randint(1, 3)) % 4
        (root / "lib.py").write_text(library(changed))
        plain = fails(sys.executable, "-m", "pytest", "-p", "no:cacheprovider")
        yield plain, fails("fastci", "run", "--cluster=off", "--base=HEAD", *options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 100], metavar=("FIRST", "END"))
    arguments, options = parser.parse_known_args()
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTHONDONTWRITEBYTECODE="1")
    counts = Counter()
    for seed in range(*arguments.seeds):
        with tempfile.TemporaryDirectory() as root:
            for plain, ours in verdicts(seed, Path(root), options):
                counts[plain, ours] += 1
                if plain != ours:
                    print(f"seed {seed}: {'missed' if plain else 'a false alarm'}", flush=True)
    breaking, harmless = (counts[each, True] + counts[each, False] for each in (True, False))
    print(f"{counts[True, False]} missed of {breaking} changes that break a test")
    print(f"{counts[False, True]} false alarms on {harmless} others")


if __name__ == "__main__":
    main()

"""What one test leaves for a later one. Each verdict must be that of plain pytest."""

import subprocess
import sys

import pytest

LIB = """\
import argparse, contextvars, functools, logging, os, sys, time
DEFAULTS = {"lr": 1, "betas": [9, 99]}
ARGS = argparse.Namespace(size=1)
PHASE = contextvars.ContextVar("phase", default="train")
LOG = logging.getLogger("lib")
class Model:
    layers = []
    def __init__(self):
        self.own = list(self.layers)
def merged():
    found = dict(DEFAULTS)
    found.update(lr=2)
def reordered():
    betas = list(DEFAULTS["betas"])
    betas.reverse()
def resized():
    args = argparse.Namespace()
    args.size = 2
def grown():
    Model().own.append(1)
def remember(seen=[]):
    return seen
def remembered():
    seen = list(remember())
    seen += [1]
@functools.lru_cache(maxsize=4)
def table(size):
    return [0] * size
def filled():
    rows = list(table(2))
    rows[0] = 1
def variable(): return 1
def folder(): return 2
def phase(): return 3
def patched(): return 4
def silenced(): return 5
def saved(): return 6
def trained(weights):
    weights = dict(weights)
    weights["w"] = 1
"""
# For each function above: the edit after which it leaves state, and what a later test asserts.
LEAKS = {
    "merged": ("dict(DEFAULTS)", "DEFAULTS", "DEFAULTS['lr'] == 1"),
    "reordered": ('list(DEFAULTS["betas"])', 'DEFAULTS["betas"]', "DEFAULTS['betas'][0] == 9"),
    "resized": ("argparse.Namespace()", "ARGS", "ARGS.size == 1"),
    "grown": ("list(self.layers)", "self.layers", "not Model.layers"),
    "remembered": ("list(remember())", "remember()", "not remember()"),
    "filled": ("list(table(2))", "table(2)", "table(2) == [0, 0]"),
    "variable": ("return 1", "os.environ.update(TZ='UTC')", "'T' + 'Z' not in os.environ"),
    "folder": ("return 2", "os.chdir('..')", "os.path.basename(os.getcwd()) == 'project'"),
    "phase": ("return 3", "PHASE.set('eval')", "PHASE.get() == 'train'"),
    "patched": ("return 4", "vars(time).update(ctime=lambda: '')", "time.ctime()"),
    "silenced": ("return 5", "LOG.setLevel(50)", "LOG.isEnabledFor(30)"),
    "saved": ("return 6", "open('latest', 'w').close()", "not os.path.exists('latest')"),
    "trained": ("dict(weights)", "weights", "weights == {'w': 0}"),
}
FIXTURE = "import pytest\n@pytest.fixture(scope='session')\ndef weights(): return {'w': 0}\n"


def failed(ended):
    return {name for name, test in ended.tests.items() if test["outcome"] == "failed"}


def failed_under_pytest():
    command = [sys.executable, "-m", "pytest", "--tb=no", "-rf", "-p", "no:cacheprovider"]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return {line.split()[1].partition("::")[2] for line in lines if line.startswith("FAILED")}


def test_a_change_that_begins_to_leave_state_runs_those_that_can_see_it(checkout, monkeypatch):
    monkeypatch.delenv("TZ", raising=False)
    arguments = {name: "weights" * (name == "trained") for name in LEAKS}
    writers = (f"def test_{name}({a}): {name}({a})\n" for name, a in arguments.items())
    readers = (
        f"def test_sees_{name}({a}): assert {LEAKS[name][2]}\n" for name, a in arguments.items()
    )
    start = "import os, time\nfrom lib import *\n"
    checkout.record(
        {
            "pyproject.toml": "[tool.fastci]\nconfirm = false\n",
            "conftest.py": FIXTURE,
            "lib.py": LIB,
            "test_0.py": "def test_earlier(): pass\n",
            "test_a.py": start + "".join(writers),
            "test_b.py": start + "".join(readers) + "def test_bystander(): pass\n",
        }
    )
    for name, (old, new, _) in LEAKS.items():
        checkout.edit("lib.py", old, new)
        ended = checkout.run()
        assert (ended.status, failed(ended)) == (1, {f"test_sees_{name}"}), name
        assert "test_earlier" in ended.decided("unaffected")
        is_of_process = name in ("variable", "folder", "patched")
        assert ("test_bystander" in ended.decided("run")) == is_of_process, name
        checkout.git("checkout", ".")
        checkout.git("clean", "--force")


def test_what_the_base_left_too_runs_nothing_more(checkout):
    library = """\
        import functools, os, tempfile
        CALLS, LOG, MODE = [0], [], {"type": "a"}
        @functools.cache
        def table(size): return [0] * size
        def work(size):
            CALLS[0] += 1
            LOG.append("worked")
            MODE["type"] = "b"
            os.environ["SCRATCH"] = tempfile.gettempdir() + f"/{os.getpid()}"
            return table(size)
        def one(): return 1
        """
    tests = """\
        import os, pytest
        from lib import *
        @pytest.fixture(scope="module", autouse=True)
        def mode():
            os.environ["MODE"] = "test"
            yield
            del os.environ["MODE"]
        def test_first(): work(1)
        def test_second(): work(1)
        def test_changed(): work(1), work(one())
        def test_later(): work(1)
        """
    checkout.record({"lib.py": library, "test_m.py": tests})
    checkout.edit("lib.py", "return 1", "return 2")
    ended = checkout.run()
    assert (ended.status, ended.tests["test_later"]["decision"]) == (0, "unaffected")


@pytest.mark.parametrize("selects_the_polluter", [True, False])
def test_a_reader_runs_after_the_test_that_pollutes_it(checkout, selects_the_polluter):
    library = """\
        CONFIG = {"scale": 1}
        def configure(config): config["scale"] = 2
        def scale(): return CONFIG["scale"]
        def size(): return 4
        """
    checkout.record(
        {
            "lib.py": library,
            "test_a.py": "import lib, time\ndef test_pollutes(): lib.configure(lib.CONFIG), time.sleep(0.1)",
            "test_b.py": "import lib\ndef test_size(): assert lib.size() == 4",
            "test_c.py": "import lib\ndef test_spared(): assert lib.CONFIG",
        }
    )
    checkout.edit("lib.py", "return 4", "return 4 * scale()")
    if selects_the_polluter:
        checkout.edit("lib.py", "= 2", "= 1 + 1")
    ended = checkout.run()
    assert failed(ended) == failed_under_pytest() == {"test_size"}
    assert ended.decided("unaffected") == {"test_spared"}


def test_a_fixture_that_loses_its_clean_up_fails_a_recording_too(checkout):
    fixture = """\
        import os, pytest
        @pytest.fixture(scope="module")
        def half():
            os.environ["PRECISION"] = "16"
            yield
            del os.environ["PRECISION"]
        """
    checkout.record(
        {
            "conftest.py": fixture,
            "test_a.py": "def test_half(half): pass",
            "test_b.py": "import os\ndef test_full(): assert 'PRECI' + 'SION' not in os.environ",
        }
    )
    checkout.edit("conftest.py", 'del os.environ["PRECISION"]', "pass")
    assert failed(checkout.run()) == {"test_full"}
    assert checkout.fastci("record").status == 1


def test_a_file_that_one_test_saves_and_another_loads(checkout):
    tests = """\
        import lib, pathlib, pytest
        @pytest.fixture(scope="session")
        def folder(tmp_path_factory): return tmp_path_factory.mktemp("shared")
        def test_save(): pathlib.Path("out.txt").write_text(lib.text())
        def test_load(): assert pathlib.Path("out.txt").read_text() == "a"
        def test_save_apart(folder): (folder / "out").write_text(lib.text())
        def test_load_apart(folder): assert (folder / "out").read_text() == "a"
        """
    checkout.record(
        {".gitignore": "out.txt", "lib.py": "def text(): return 'a'", "test_m.py": tests}
    )
    checkout.edit("lib.py", "'a'", "'b'")
    assert failed(checkout.run()) == {"test_load"}
    checkout.edit("test_m.py", 'pathlib.Path("out.txt").read_text() == "a"', "True")
    assert failed(checkout.run()) == {"test_load_apart"}


def test_what_another_file_does_as_it_is_collected_is_there(checkout):
    checkout.record(
        {
            "lib.py": "import os\ndef size(): return 4",
            "test_a.py": "import lib\ndef test_size(): assert lib.size() == 4",
            "test_b.py": "import os\nos.environ['SIZE'] = '8'\ndef test_other(): pass",
            "test_c.py": "open('../collected', 'w').close()\ndef test_spared(): pass",
            "pyproject.toml": "[tool.fastci]\nconfirm = false\n",
        }
    )
    (checkout.root.parent / "collected").unlink()
    checkout.edit("lib.py", "4", "int(os.getenv('SIZE', 4))")
    assert failed(checkout.run()) == {"test_size"}
    assert not (checkout.root.parent / "collected").exists()


def test_watching_runs_no_code_of_the_projects_and_keeps_nothing_alive(checkout):
    library = """\
        class Touchy:
            def _refuse(self, *_): raise SystemExit("touched")
            __getattr__ = __repr__ = __eq__ = __len__ = __iter__ = __bool__ = _refuse
            __hash__ = object.__hash__
        class Table(dict):
            items = keys = values = __len__ = __iter__ = Touchy._refuse
        class Buffer: pass
        TOUCHY, TABLE, HELD = Touchy(), Table({Touchy(): Touchy()}), [[Buffer()]]
        HELD.append(HELD)
        """
    tests = """\
        import lib, weakref
        def test_changes(): lib.TOUCHY.size = lib.TABLE["size"] = 10 ** 5000
        def test_frees():
            buffer = weakref.ref(lib.HELD[0][0])
            del lib.HELD[0]
            assert buffer() is None
        """
    assert "2 passed" in checkout.record({"lib.py": library, "test_m.py": tests}).output

"""What one test leaves for a later one. Each verdict must be that of plain pytest."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.usefixtures("quick_pytest")
LIB = """\
import argparse, contextvars, decimal, functools, importlib, itertools, json, logging, os, threading, time
from unittest import mock
DEFAULTS = {"lr": 1, "betas": [9, 99]}
TOKENIZER = {"eos_token_id": 1}
ARGS, LOCAL, IDS = argparse.Namespace(size=1), threading.local(), itertools.count()
PHASE = contextvars.ContextVar("phase", default="train")
VOCABULARY, DEEP = {str(n): n for n in range(5000)}, [[[[[[[[[[{"on": 0}]]]]]]]]]]
class Model:
    layers = []
def renumbered():
    numbers = dict(VOCABULARY)
    numbers["77"] = 0
def buried():
    inner = dict(DEEP[0][0][0][0][0][0][0][0][0][0])
    inner["on"] = 1
def rounded(): return 23
def merged():
    found = dict(DEFAULTS)
    found.update(lr=2)
def padded():
    tokenizer = dict(TOKENIZER)
    tokenizer["eos_token_id"] = 2
def resized():
    args = argparse.Namespace()
    args.size = 2
def grown():
    layers = list(Model.layers)
    layers += [1]
def remember(seen=[]):
    return seen
def remembered():
    seen = list(remember())
    seen += [1]
@functools.lru_cache(maxsize=4)
def table(size):
    return [0] * size
@functools.lru_cache(maxsize=1024)
def row(number):
    return [number]
def crowded():
    first = list(row(1))
    first[0] = 0
ROWS = [row(number) is None for number in range(500)]
def filled():
    rows = list(table(2))
    rows[0] = 1
def trained(weights):
    weights = dict(weights)
    weights["w"] = 1
def scaled(image):
    image = image.copy()
    image /= 2
def logged(log): return 11
def built(config): return config["n"]
def phase(): return 12
def local(): return 13
def counted(): return 14
def saved(): return 15
def variable(): return 16
def folder(): return 17
def patched(): return 18
def mocked(): return 19
def silenced(): return 20
def imported(): return 21
def reloaded(): return 22
"""
# For each function above: the edit after which it leaves state, and what a later test asserts.
OF_THE_PROJECT = {
    "merged()": ("dict(DEFAULTS)", "DEFAULTS", "DEFAULTS['lr'] == 1"),
    "padded()": ("dict(TOKENIZER)", "TOKENIZER", "TOKENIZER['eos_token_id'] == 1"),
    "resized()": ("argparse.Namespace()", "ARGS", "ARGS.size == 1"),
    "grown()": ("list(Model.layers)", "Model.layers", "not Model.layers"),
    "renumbered()": ("dict(VOCABULARY)", "VOCABULARY", "VOCABULARY['77'] == 77"),
    "buried()": ("dict(DEEP", "(DEEP", "'1' not in str(DEEP)"),
    "remembered()": ("list(remember())", "remember()", "not remember()"),
    "crowded()": ("list(row(1))", "row(1)", "row(1) == [1]"),
    "filled()": ("list(table(2))", "table(2)", "table(2) == [0, 0]"),
    "trained(weights)": ("dict(weights)", "weights", "weights == {'w': 0}"),
    "scaled(image)": ("image.copy()", "image", "image.max() == 1"),
    "logged(log)": ("11", "log.info()", "not log.mock_calls"),
    "built(config)": ('config["n"]', 'config.pop("n")', "config"),
    "phase()": ("12", "PHASE.set('eval')", "PHASE.get() == 'train'"),
    "local()": ("13", "vars(LOCAL).__ior__({'on': 1})", "not vars(LOCAL)"),
    "counted()": ("14", "next(IDS)", "repr(IDS) == 'count(0)'"),
    "saved()": ("15", "open('latest', 'w').close()", "not os.path.exists('latest')"),
}
OF_THE_PROCESS = {
    "variable()": ("16", "os.environ.update(LEAKED='1')", "'LEA' + 'KED' not in os.environ"),
    "folder()": ("17", "os.chdir('..')", "os.getcwd().endswith('project')"),
    "patched()": ("18", "vars(time).update(ctime=lambda: '')", "time.ctime()"),
    "mocked()": ("19", "mock.patch('json.JSONDecoder.decode').start()", "json.loads('1') == 1"),
    "silenced()": ("20", "logging.getLogger('a').setLevel(50)", "not logging.getLogger('a').level"),
    "rounded()": ("23", "decimal.setcontext(decimal.Context(1))", "decimal.Decimal(1) + 10 == 11"),
    "imported()": ("21", "importlib.import_module('fast')", "'FA' + 'ST' not in os.environ"),
    "reloaded()": ("22", "importlib.reload(errors)", "errors.Refused is Refused"),
}
FIXTURES = """\
import pytest
from unittest import mock
@pytest.fixture(scope="session")
def weights(): return {"w": 0}
@pytest.fixture(scope="module")
def image(): return __import__("numpy").ones((3, 224, 224))
@pytest.fixture(scope="module")
def log(): return mock.Mock()
def pytest_generate_tests(metafunc, config={"n": 1}):
    if "config" in metafunc.fixturenames:
        metafunc.parametrize("config", [config], ids=[pytest.HIDDEN_PARAM])
"""


def failed(ended):
    return {name for name, test in ended.tests.items() if test["outcome"] == "failed"}


def failed_under_pytest():
    command = [sys.executable, "-m", "pytest", "--tb=no", "-rf", "-p", "no:cacheprovider"]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return {line.split()[1].partition("::")[2] for line in lines if line.startswith("FAILED")}


def recorded_with(checkout, leaks):
    writers = (f"def test_{call}: {call}\n" for call in leaks)
    readers = (f"def test_sees_{call}: assert {leaks[call][2]}\n" for call in leaks)
    tests = "from lib import *\nfrom errors import Refused\ndef test_earlier(): pass\n"
    checkout.record(
        {
            "pyproject.toml": "[tool.fastci]\nconfirm = false\n",
            "conftest.py": FIXTURES,
            "errors.py": "class Refused(Exception): pass",
            "fast.py": "import os\nos.environ['FAST'] = '1'",
            "lib.py": "import errors\n" + LIB,
            "test_m.py": "".join([tests, *writers, *readers, "def test_bystander(): pass\n"]),
        }
    )


def seeing(calls):
    return {f"test_sees_{call.partition('(')[0]}" for call in calls}


def test_a_change_that_begins_to_leave_state_runs_those_that_can_see_it(checkout):
    recorded_with(checkout, OF_THE_PROJECT)
    for old, new, _ in OF_THE_PROJECT.values():
        checkout.edit("lib.py", old, new)
    ended = checkout.run()
    assert failed(ended) == seeing(OF_THE_PROJECT)
    assert "test_earlier" in ended.decided("unaffected")


def test_all_later_tests_can_see_the_state_of_the_process(checkout):
    recorded_with(checkout, OF_THE_PROCESS)
    for call, (old, new, _) in OF_THE_PROCESS.items():
        checkout.edit("lib.py", old, new)
        ended = checkout.run()
        assert failed(ended) == seeing([call])
        assert ended.decided("unaffected") >= {"test_earlier"}
        assert "test_bystander" in ended.decided("run"), call
        checkout.git("checkout", ".")


def test_a_test_runs_after_those_that_prepared_its_way(checkout):
    library = """\
        import os
        _GROUP, _cache, NAMES, SETTINGS, OPEN = None, {}, {}, {"mode": 1}, {}
        class Store:
            def __init__(self): self.rows = {}
            def get(self, key):
                if key in self.rows:
                    return "hit"
                self.rows[key] = key
        result_cache = Store()
        def init():
            global _GROUP
            if _GROUP:
                return "again"
            _GROUP = [1]
        def get(key):
            if key in _cache:
                return "known"
            _cache[key] = key
        def names(): return [str(name) for name in NAMES]
        def size(): return 4
        """
    first = """\
        import pytest
        from lib import *
        def test_inits(): init()
        def test_fills(): get(1)
        def test_registers(): NAMES[3] = 3
        def test_configures(): SETTINGS["mode"] = 2
        def test_opens(): OPEN["file"] = 1
        def test_closes(): OPEN.pop("file")
        @pytest.mark.xfail
        def test_leaks(): os.environ["SIZE"] = "2"; assert False
        """
    later = """\
        from lib import *
        def test_init(): init()
        def test_get(): get(1)
        def test_names(): names()
        def test_size(): assert size() == 4
        """
    store = "import lib\ndef test_miss(): lib.result_cache.get(1)\ndef test_hit(): lib.result_cache.get(1)"
    closed = "import lib\ndef test_closed(): assert not lib.OPEN"
    files = {"test_a.py": first, "test_b.py": later, "test_c.py": closed, "test_store.py": store}
    checkout.record(
        {"lib.py": library, "pyproject.toml": "[tool.fastci]\nconfirm = false", **files}
    )
    edits = {'"again"': "1 / 0", '"known"': "1 / 0", "str(name)": "name.lower()"}
    for old, new in {**edits, "return 4": "return int(os.getenv('SIZE', 4))"}.items():
        checkout.edit("lib.py", old, new)
    checkout.write({"test_new.py": "import lib\ndef test_new(): assert lib.SETTINGS['mode'] == 1"})
    assert failed(checkout.run()) == failed_under_pytest() != set()

    for path, old, new, broken in [
        ("lib.py", '"hit"', "1 / 0", "test_hit"),
        ("test_a.py", "def test_closes", "@pytest.mark.skip\ndef test_closes", "test_closed"),
    ]:
        checkout.git("checkout", ".")
        checkout.git("clean", "--force")
        checkout.edit(path, old, new)
        assert failed(checkout.run()) == {broken}


def test_state_that_each_test_sets_up_anew_needs_no_second_start(checkout):
    tests = """\
        import pytest
        from lib import initialise, one
        @pytest.mark.parametrize("size", [1, 2, 3, 4])
        def test_layout(size): initialise(size)
        def test_changed(): initialise(2), one()
        def test_later(): initialise(1)
        """
    library = """\
        RANKS = None
        def initialise(size):
            global RANKS
            RANKS = list(range(size))
        def one(): return 1
        """
    checkout.record({"lib.py": library, "test_m.py": tests})
    checkout.edit("lib.py", "return 1", "return 2")
    assert checkout.run().decided("run") == {"test_layout[4]", "test_changed"}


def test_a_teardown_that_checks_all_its_tests_is_no_failure_of_a_part(checkout):
    tests = """\
        import lib, pytest
        @pytest.fixture(scope="session")
        def seen():
            yield (names := set())
            assert names == {"a", "b"}
        def test_a(seen): seen.add(lib.name())
        def test_b(seen): seen.add("b")
        """
    checkout.record({"lib.py": "def name(): return 'a'", "test_m.py": tests})
    checkout.edit("lib.py", "'a'", "'A'.lower()")
    assert checkout.run().status == 0


def test_what_the_base_left_too_runs_nothing_more(checkout):
    library = """\
        import functools, os, tempfile, uuid
        CALLS, LOG, MODE = [0], [], {"type": "a"}
        @functools.cache
        def table(size): return [0] * size
        def work(size):
            CALLS[0] += 1
            LOG.append("worked")
            MODE["type"] = "b"
            os.environ["RUN"] = str(uuid.uuid4())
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
        def folder(tmp_path_factory): return str(tmp_path_factory.mktemp("shared"))
        def test_save(): pathlib.Path("out.txt").write_text(lib.text())
        def test_load(): assert pathlib.Path("out.txt").read_text() == "a"
        def test_save_apart(folder): pathlib.Path(folder, "out").write_text(lib.text())
        def test_load_apart(folder): assert pathlib.Path(folder, "out").read_text() == "a"
        """
    checkout.record(
        {".gitignore": "out.txt", "lib.py": "def text(): return 'a'", "test_m.py": tests}
    )
    checkout.edit("lib.py", "'a'", "'b'")
    assert failed(checkout.run()) == {"test_load"}
    checkout.edit("test_m.py", 'pathlib.Path("out.txt").read_text() == "a"', "True")
    assert failed(checkout.run()) == {"test_load_apart"}


# Earlier tests; one that uses `value()`, which goes from 1 to 2; and what a later one asserts.
STORED_BY_A_TEST = {
    "one of several entries": ("", "fresh.update(loss=value(), steps=2)", "fresh['loss'] == 1"),
    "a key": ("", "TABLE[str(value())] = 0", "[*TABLE] == ['1']"),
    "no longer an entry": (
        "",
        "TABLE.update({'a': 0, 'b' * value(): 0}); TABLE.pop('bb', 0)",
        "'b' in TABLE",
    ),
    "to a list": ("LOG.append(0);LOG.append(0)", "LOG.append(value())", "sum(LOG) == 1"),
    "to a count": ("", "fresh.update(n=fresh.get('n', 0) + value())", "fresh['n'] == 1"),
    "a value seen before": ("choose(2);choose(1)", "choose(value())", "chosen() == 1"),
    "the first value": ("Flags.level = 1", "Flags.level = value()", "Flags.level == 1"),
}


@pytest.mark.parametrize("case", STORED_BY_A_TEST)
def test_what_a_test_itself_stores_of_the_change_reaches_later_ones(checkout, case):
    earlier, writer, reader = STORED_BY_A_TEST[case]
    state = """\
        import pytest
        TABLE, LOG, _CHOSEN = {}, [], None
        class Flags: level = 2
        def choose(new):
            global _CHOSEN
            _CHOSEN = new
        def chosen(): return _CHOSEN
        @pytest.fixture(scope="session")
        def fresh(): return {}
        """
    bodies = [*filter(None, earlier.split(";")), writer, f"assert {reader}"]
    tests = (f"def test_{n}({'fresh' * ('fresh' in b)}): {b}\n" for n, b in enumerate(bodies))
    imports = "from state import *\nfrom lib import value\n"
    files = {"lib.py": "def value(): return 1", "state.py": state}
    checkout.record({**files, "test_m.py": "".join([imports, *tests])})
    checkout.edit("lib.py", "1", "2")
    assert failed(checkout.run()) == failed_under_pytest() == {f"test_{len(bodies) - 1}"}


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
        class Unhashable(type):
            def __eq__(self, other): return self is other
        TOUCHY, TABLE, HELD = Touchy(), Table({Touchy(): Touchy()}), [[Buffer()]]
        HELD.append(HELD)
        """
    tests = """\
        import lib, sys, weakref
        from unittest import mock
        sys.modules["torch"] = sys.modules["numpy"] = mock.MagicMock()
        def test_changes(): lib.TOUCHY.size = lib.TABLE["size"] = 10 ** 5000
        def test_odd_class(): lib.ODD = lib.Unhashable("Odd", (), {})()
        def test_frees():
            buffer = weakref.ref(lib.HELD[0][0])
            del lib.HELD[0]
            assert buffer() is None
        """
    assert "3 passed" in checkout.record({"lib.py": library, "test_m.py": tests}).output


DRAWING = """\
import random, numpy
def start(): random.seed(1)
def noise(): return [random.random() for _ in range(2)]
def weights(): return numpy.random.rand(3)
def one(): return 1
"""
DRAWING_TESTS = """\
import lib, numpy, random
def test_unseeded(): random.random()
def test_seeds(): lib.start()
def test_noise(): lib.noise(), lib.one()
def test_bystander(): pass
def test_inherits(): assert random.randrange(1000) == 782
def test_seeds_again(): random.seed(2), random.random()
def test_beyond(): random.random()
def test_weights(): lib.weights()
def test_inherits_from_import(): assert round(numpy.random.rand(), 4) == 0.5449
"""


def test_those_that_inherit_a_seeded_generator_run_when_the_draws_before_them_change(checkout):
    seeding = "import numpy\nnumpy.random.seed(0)"
    files = {"lib.py": DRAWING, "test_a.py": seeding, "test_m.py": DRAWING_TESTS}
    checkout.record({"pyproject.toml": "[tool.fastci]\nconfirm = false", **files})
    chain = {"test_seeds", "test_noise", "test_inherits"}
    of_numpy = {"test_weights", "test_inherits_from_import"}
    for path, old, new, selected, broken in [
        ("lib.py", "return 1", "return 2", {"test_noise"}, set()),
        ("lib.py", "range(2)", "range(3)", chain, {"test_inherits"}),
        ("lib.py", "seed(1)", "seed(3)", chain, {"test_inherits"}),
        ("lib.py", "rand(3)", "rand(4)", of_numpy, {"test_inherits_from_import"}),
        ("test_m.py", "def test_noise", "def gone", chain - {"test_noise"}, {"test_inherits"}),
        (
            "lib.py",
            "def one",
            "W = numpy.random.rand()\ndef one",
            of_numpy,
            of_numpy - {"test_weights"},
        ),
    ]:
        checkout.edit(path, old, new)
        ended = checkout.run()
        assert (ended.decided("run"), failed(ended)) == (selected, broken), new
        checkout.git("checkout", ".")


def test_a_file_of_classes_whose_import_sets_state_is_always_collected(checkout):
    files = {
        "lib.py": "import os\ndef mode():\n    return os.environ.get('MODE', 'safe')\n",
        "a/__init__.py": "",
        "a/test_a.py": "from lib import mode\ndef test_0(): pass\ndef test_first(): assert mode() != 'FAST'",
        "b/test_b.py": "import os\nos.environ['MODE'] = 'fast'\nclass TestB:\n  def test_b(_): pass",
    }
    checkout.record(files)
    checkout.edit("lib.py", "'safe')", "'safe').upper()")
    ended = checkout.run()
    assert (ended.decided("run"), ended.tests["test_first"]["outcome"]) == (
        {"test_first"},
        "failed",
    )


def test_a_pool_of_ports_that_differ_in_every_run_brings_no_followers(checkout):
    pool = (
        "import os\n_PORTS = [os.getpid() + n for n in range(9)]\ndef take(): return _PORTS.pop()\n"
    )
    tests = "import lib, pool\ndef test_a(): assert lib.one() and pool.take()\ndef test_b(): pool.take()"
    checkout.record({"pool.py": pool, "lib.py": "def one():\n    return 1\n", "test_m.py": tests})
    checkout.edit("lib.py", "1", "2")
    assert [each["outcome"] for each in checkout.run().tests.values()] == ["passed", None]


STYLES = """\
    import functools
    class Style:
        def __init__(self, size):
            self.size, self._hash, self._text = size, None, None
        def __hash__(self):
            self._hash = self._hash or hash(f"style {self.size}")
            return self._hash
        def text(self):
            self._text = self._text or str(self.size)
            return self._text
    STYLES = [Style(size) for size in range(50)]
    WIDTHS, SHOWN = {STYLES[0]: 0, STYLES[1]: 0, STYLES[2]: 0}, set()
    @functools.lru_cache(maxsize=99)
    def bigger(style): return Style(style.size + 1)
    def show(*sizes):
        SHOWN.add(Style(0))
        for size in sizes: STYLES[size].text(), bigger(STYLES[size]).text()
    """


def record_styles(checkout, changed, later):
    tests = f"""\
        import pytest
        from lib import value
        from styles import *
        @pytest.mark.parametrize("size", range(30))
        def test_earlier(size): show(size)
        def test_changed(): {changed}
        def test_later(): {later}
        """
    files = {"lib.py": "def value(): return 1", "styles.py": STYLES, "test_m.py": tests}
    checkout.record(files, "--no-reduce")
    checkout.edit("lib.py", "1", "2")


def test_what_shared_objects_work_out_on_first_use_brings_no_followers(checkout):
    record_styles(checkout, "show(*range(30), value())", "show(3)")
    ended = checkout.run()
    assert (ended.status, ended.decided("run")) == (0, {"test_changed"})


@pytest.mark.parametrize(
    ("changed", "later"),
    [
        ("STYLES[40]._text = str(value())", "STYLES[40].text() == '1'"),
        ("WIDTHS[STYLES[1]] = value() - 1", "WIDTHS[STYLES[1]] == 0"),
        ("show(0); bigger(STYLES[0]).size = value() ** 9", "bigger(STYLES[0]).size == 1"),
    ],
    ids=["filled otherwise", "under an object", "in a cached object"],
)
def test_a_change_among_shared_objects_reaches_later_tests(checkout, changed, later):
    record_styles(checkout, changed, f"assert {later}")
    assert failed(checkout.run()) == failed_under_pytest() == {"test_later"}


def test_a_deep_value_with_shared_parts_is_compared(checkout):
    tests = """\
        from lib import value
        KEPT = {}
        def test_keeps():
            deep, steps = {"leaf": "'" * value()}, [{}]
            for _ in range(25): deep = {"inner": deep}
            for _ in range(60): steps.append({"left": steps[-1], "right": steps[-1]})
            KEPT["all"] = [deep, steps]
        def test_later(): assert "''" not in str(KEPT["all"][0])
        """
    checkout.record({"lib.py": "def value(): return 1", "test_m.py": tests}, "--no-reduce")
    checkout.edit("lib.py", "1", "2")
    assert failed(checkout.run()) == {"test_later"}


def test_a_cached_value_with_shared_parts_is_compared_under_an_object(checkout):
    tests = """\
        import functools
        from lib import value
        KEY = frozenset()
        @functools.cache
        def steps_of(key):
            steps = [{}]
            for _ in range(60): steps.append({"left": steps[-1], "right": steps[-1]})
            return steps
        def test_keeps(): steps_of(KEY)[0]["leaf"] = value()
        def test_later(): assert dict(steps_of(KEY)[0]) == {"leaf": 1}
        """
    checkout.record({"lib.py": "def value(): return 1", "test_m.py": tests}, "--no-reduce")
    checkout.edit("lib.py", "1", "2")
    assert checkout.run().tests["test_later"]["outcome"] == "failed"

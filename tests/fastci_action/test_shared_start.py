"""Ranks that are clones of one pytest see what new interpreters would."""

import json
import os
import subprocess
import sys

import pytest

from fastci_action.execute import cleanup
from fastci_action.project import machine

# It starts ranks as torchrun does, and takes no import of torch to do so.
LAUNCHER = f"""\
    #!{sys.executable}
    import os, subprocess, sys, time
    from _fastci import forkserver
    forkserver.install(None)
    common = dict(os.environ, TORCHELASTIC_RUN_ID="1", LOCAL_WORLD_SIZE="4")
    ranks = [
        subprocess.Popen(
            [sys.executable, "-u", *sys.argv[1:]],
            env=dict(common, RANK=str(rank), LOCAL_RANK=str(rank)),
            start_new_session=True,
        )
        for rank in range(4)
    ]
    while None in (statuses := [each.poll() for each in ranks]) and not any(statuses):
        time.sleep(0.01)
    sys.exit(any(statuses))
    """
CONFTEST = """\
    import os, random, subprocess, sys, threading, time, library
    open("../starts", "a").write(".")
    reading = open("conftest.py", "rb", buffering=0)
    SEEN = eval(open("../expression").read())
    if open("../broken").read() == os.environ.get("LOCAL_RANK" * bool(os.path.getsize("../broken"))):
        raise ImportError("only here")
    """
TEST = """\
    import json, os, random, conftest, lib
    def test_it(capfd):
        rank = os.environ["RANK"]
        print(rank)
        assert (capfd.readouterr().out, conftest.reading.read(6)) == (f"{rank}\\n", b"import")
        seen = [conftest.SEEN, hash("text"), random.random(), os.getppid()]
        json.dump(seen, open(f"../new{rank}", "w"))
        os.replace(f"../new{rank}", f"../rank{rank}")  # a rank may be stopped at any time
        assert lib.names()
    """


@pytest.fixture
def launch(checkout, monkeypatch):
    """Runs a pull request whose conftest works out an expression as it is imported."""
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    outside = checkout.root.parent
    checkout.write({"../launcher": LAUNCHER, "../expression": "0", "../broken": ""})
    scan = "import os\ndef settings(): return {k.lower(): v for k, v in os.environ.items()}\nsettings()"
    checkout.write({"../site/library.py": scan})
    monkeypatch.setenv("PYTHONPATH", str(outside / "site"))
    os.chmod(outside / "launcher", 0o700)
    options = ["--launcher", str(outside / "launcher"), "--no-reduce"]
    files = {"conftest.py": CONFTEST, "test_m.py": TEST, "lib.py": "def names():\n    return 'a'\n"}
    checkout.record(files, *options)
    checkout.edit("lib.py", "'a'", "'b'")

    def run(expression, status=0):
        checkout.write({"../expression": expression, "../starts": ""})
        ended = checkout.run(*options)
        assert ended.status == status, ended.output
        seen = [json.loads((outside / f"rank{rank}").read_text()) for rank in range(4)]
        return len((outside / "starts").read_text()), *map(list, zip(*seen, strict=True))

    return run


def test_ranks_share_their_start_but_not_what_is_their_own(launch):
    starts, _, hashes, drawn, parents = launch("0")
    assert (starts, len(set(drawn)), len(set(parents))) == (2, 4, 1)
    assert hashes[0] == hashes[3] != hashes[1] == hashes[2]  # a group is 0 and 1, or 0 and 2
    assert len(set(launch("random.seed(1)")[3])) == 1
    for expression in ("os.getenv('LOCAL_RANK')", "library.settings()['rank']"):
        assert launch(expression)[:2] == (2, list("0123")), expression
    assert launch("subprocess.getoutput('echo $RANK')")[:2] == (2, list("0123"))
    for expression in ("os.getpid()", "random.Random().random()", "random.random()"):
        assert len(set(launch(expression)[1])) == 4, expression
    thread = "threading.Thread(target=time.sleep, args=[99], daemon=True).start()"
    assert launch(f"{thread} or threading.active_count()")[:2] == (2, [2] * 4)


def test_each_rank_starts_for_itself_where_sharing_could_hide_a_fault(checkout, launch):
    assert launch("os.pipe() and 0")[0] == 4
    checkout.write({"../broken": "2"})
    launch("0", status=1)
    checkout.write({"../broken": ""})
    checkout.edit("lib.py", "'b'", "list({'b', 'c'})")
    starts, _, hashes, *_ = launch("0")
    assert (starts, len(set(hashes))) == (4, 4)


def test_a_set_costs_more_starts_only_if_a_test_can_see_its_order(checkout, launch):
    checkout.edit("lib.py", "'b'", "'b' in {'b', 'c'}  # as set above")
    assert launch("0")[0] == 2
    checkout.write({"lib.py": "def names():\n    return 'a'\ndef unused():\n    return [*{1, 2}]"})
    assert launch("0")[0] == 1  # no test runs
    checkout.edit("lib.py", "return 'a'", "return unused()")
    starts, _, hashes, *_ = launch("0")
    assert (starts, len(set(hashes))) == (2 + 4, 4)


def test_a_file_that_breaks_in_the_slowest_rank_alone_fails_a_run_of_no_test(checkout, launch):
    late = "import os, time\nassert os.environ['RANK'] != '3' or time.sleep(0.5)\n"
    checkout.write({"lib.py": "def names():\n    return 'a'\n", "test_new.py": late})
    ended = checkout.run("--launcher", str(checkout.root.parent / "launcher"))
    assert (ended.status, "test_new.py" in ended.report["errors"][0]) == (1, True)


def test_what_was_made_before_the_split_is_collected_on_request_and_as_rank_0_ends(launch):
    cycle = "(c := type('Cycle', (), {}), __import__('weakref').ref(c), (c := 0))[1]"
    split_and_collect = "os.getenv('RANK'), __import__('gc').collect()"
    assert launch(f"((ref := {cycle}), {split_and_collect}, ref() is None)[-1]")[1] == [True] * 4
    crash = "type('Held', (), {'__del__': lambda _, end=os._exit: end(3)})()"
    launch(f"vars(library).setdefault('held', {crash}) and 0", status=1)


def test_a_variable_that_a_rank_now_leaves_reaches_the_tests_after_it(checkout, launch):
    options = ["--launcher", str(checkout.root.parent / "launcher")]
    later = "import os\ndef test_later(): assert 'LE' + 'FT' not in os.environ"
    checkout.commit({"test_z.py": later})
    checkout.git("branch", "--force", "main")
    assert checkout.fastci("record", *options).status == 0
    checkout.edit("lib.py", "return 'b'", "return __import__('os').environ.setdefault('LEFT', '1')")
    ended = checkout.run(*options)
    assert (ended.status, ended.tests["test_later"]["outcome"]) == (1, "failed")


def test_a_finalizer_of_the_projects_runs_in_any_rank(checkout, launch):
    held = "class Held:\n    def __del__(self, end=__import__('os')._exit): end(3)\n"
    checkout.write({"finalized.py": held})
    make = "vars(library).setdefault('held', __import__('finalized').Held())"
    launch(f"os.getenv('RANK') == '2' and {make} and 0", status=1)


def test_tests_that_only_collection_brings_to_light_get_two_hash_seeds_too(checkout, launch):
    options = ["--launcher", str(checkout.root.parent / "launcher")]
    later = "import flags\nif hasattr(flags, 'MORE'):\n    from checks import *\n"
    checks = "import os\ndef test_new(): open('../hashes', 'a').write(f\"{hash('text')} \")"
    files = {"test_z.py": later, "src/checks.py": checks, "src/flags.py": "LESS = 1\n"}
    checkout.commit({**files, "pytest.ini": "[pytest]\npythonpath = src"})
    checkout.git("branch", "--force", "main")
    assert checkout.fastci("record", *options).status == 0
    checkout.edit("src/flags.py", "LESS", "MORE = 1\nLESS")
    assert launch("0")[0] == 1 + 2
    assert len(set((checkout.root.parent / "hashes").read_text().split())) == 2


def test_a_group_of_zombies_is_not_waited_for():
    ended = subprocess.Popen(["true"], start_new_session=True)
    os.waitid(os.P_PID, ended.pid, os.WEXITED | os.WNOWAIT)
    polls = []
    cleanup.stop_groups([ended.pid], False, lambda: polls.append(1))
    assert (polls, ended.wait()) == ([], 0)

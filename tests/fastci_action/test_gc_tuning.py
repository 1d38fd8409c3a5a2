"""The collections of garbage that a process is spared change no result."""

import subprocess
import sys

import pytest

AS_IF_TORCH = "import sys; sys.modules['torch'] = type(sys)('torch')"


def test_a_crash_as_a_child_exits_is_not_hidden(checkout):
    child = """\
        import gc, os, torch, weakref
        class Cycle: pass
        gc.disable()
        cycle = Cycle()
        cycle.own = cycle
        watch = weakref.ref(cycle, lambda _, os=os: (os.write(2, b"freed twice"), os._exit(3)))
        del cycle
        gc.enable()
        """
    test = """\
        import subprocess, sys
        def test_child():
            done = subprocess.run([sys.executable, "child.py"], capture_output=True)
            assert (done.returncode, done.stderr) == (3, b"freed twice")
        """
    checkout.commit(
        {
            "torch.py": "from unittest.mock import Mock\n_C = Mock()",
            "child.py": child,
            "test_m.py": test,
        }
    )
    assert subprocess.run([sys.executable, "child.py"]).returncode == 3
    assert checkout.run().tests["test_child"]["outcome"] == "passed"


def test_a_leak_that_a_filter_makes_an_error_fails_the_run(checkout):
    checkout.record(
        {
            "pytest.ini": "[pytest]\nfilterwarnings = error",
            "lib.py": """\
                import gc
                def read():
                    gc.disable()
                    held = [open(__file__)]
                    held.append(held)
                    held[0].close()
                """,
            "test_m.py": "import lib\ndef test_read(): lib.read()",
        }
    )
    checkout.edit("lib.py", "held[0].close()", "pass")
    ended = checkout.run()
    assert (ended.status, len(ended.report["errors"])) == (1, 1), ended.output


@pytest.mark.parametrize("hasten", [True, False])
def test_the_setting(checkout, hasten):
    checkout.commit(
        {
            "pyproject.toml": f"[tool.fastci]\nhasten = {str(hasten).lower()}",
            "sympy.py": "import gc\nhad_collections = gc.isenabled()",
            "test_m.py": f"""\
                import gc, sympy
                def test_it(): assert gc.isenabled() and sympy.had_collections != {hasten}
                """,
        }
    )
    assert checkout.run().tests["test_it"]["outcome"] == "passed"


@pytest.mark.parametrize("own", ["", "gc.set_threshold(500, 5, 7)"])
def test_tests_find_the_thresholds_that_they_would_under_plain_pytest(checkout, own):
    show = f"import gc\n{own}\ndef test_it(): print(gc.get_threshold(), file=open('../seen', 'a'))"
    checkout.commit({"test_m.py": show})
    subprocess.run([sys.executable, "-m", "pytest"], check=True, capture_output=True)
    checkout.run()
    plain, ours = (checkout.root.parent / "seen").read_text().splitlines()
    assert plain == ours


def test_gloo_subgroups_share_a_thread_that_ends_with_their_job(checkout):
    test = """\
        import datetime, glob, torch, torch.distributed as dist
        def threads(name):
            return sum(name in open(each).read() for each in glob.glob("/proc/self/task/*/comm"))
        def loops():
            return threads("gloo_tcp")
        def test_it():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            groups = [dist.new_group(timeout=datetime.timedelta(seconds=n)) for n in (7, 8, 9)]
            dist.all_reduce(torch.ones(1), group=groups[2])
            assert groups[2]._get_backend(torch.device("cpu")).options._timeout.seconds == 9
            assert loops() == 2 and threads("pt_gloo")
            dist.destroy_process_group(groups.pop())
            del groups
            dist.destroy_process_group()
            assert loops() == 0 and not threads("pt_gloo")
        """
    checkout.commit({"test_m.py": test})
    ended = checkout.run()
    assert ended.status == 0, ended.output


AT_EXIT = {
    "an open file": "held = open('../seen', 'w'); held.write('done')",
    "a finalizer": "class Held:\n    def __del__(self, say=say): say()\nheld = Held()",
    "a generator": "def paused(say=say):\n    try: yield\n    finally: say()\nnext(held := paused())",
}


@pytest.mark.parametrize("kind", AT_EXIT)
@pytest.mark.parametrize("where", ["import job", "subprocess.run([sys.executable, 'job.py'])"])
def test_what_only_the_last_collection_brings_about_still_happens(checkout, kind, where):
    say = "def say(open=open):\n    with open('../seen', 'w') as file: file.write('done')"
    job = f"{AS_IF_TORCH}\n{say}\n{AT_EXIT[kind]}\ncycle = [held]\ncycle.append(cycle)\n"
    test = f"import subprocess, sys\n{where}\ndef test_it(): pass"
    checkout.commit({"job.py": job, "test_m.py": test})
    for command in ["run", "--base=main"], ["record"]:
        assert checkout.fastci(*command).status == 0
        assert (checkout.root.parent / "seen").read_text() == "done"
        (checkout.root.parent / "seen").unlink()


def test_a_test_that_asks_the_collector_sees_what_collection_made(checkout):
    test = """\
        import gc, weakref
        from gc import collect
        class Cycle: pass
        kept = [Cycle()]
        kept[0].own = kept[0]
        not_begun = (each for each in ())
        def test_it():
            assert gc.get_freeze_count() > 10_000
            assert any(each is kept for each in gc.get_referrers(kept[0]))
            assert tuple not in map(type, gc.get_referrers(kept[0]))
            gone = weakref.ref(kept.pop())
            collect()
            assert gone() is None
        """
    checkout.commit({"conftest.py": AS_IF_TORCH, "test_m.py": test})
    ended = checkout.run()
    assert ended.status == 0, ended.output

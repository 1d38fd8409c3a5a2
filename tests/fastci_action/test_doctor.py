import subprocess
import sys
import time


def rows(ended):
    lines = [line for line in ended.output.splitlines() if line[:1].isalpha()]
    return {line[8:21].strip(): f"{line[:8].strip()}: {line[21:]}" for line in lines}


def test_evidence_is_missing_then_fresh_then_old_then_damaged(checkout, arithmetic, monkeypatch):
    checkout.commit({**arithmetic, "torch.py": "raise ImportError('no libcudnn')"})
    ended = checkout.fastci("doctor")
    assert ended.status == 1
    assert rows(ended)["torch"].startswith("problem: cannot be imported: ImportError: no libcudnn")
    assert rows(ended)["Evidence"].startswith("note: there is no evidence yet")
    assert rows(ended)["pytest"][4].isdigit()

    checkout.record({})
    assert rows(checkout.fastci("doctor"))["Evidence"].startswith("ok: 2 tests, recorded 0 days")
    checkout.commit()
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 9 * 86_400)
    assert rows(checkout.fastci("doctor"))["Evidence"].startswith("note: 2 tests, recorded 9 days")
    (checkout.root / ".fastci/evidence.sqlite").write_text("no database" * 100)
    assert rows(checkout.fastci("doctor"))["Evidence"].startswith("problem:")


def test_a_missing_compiler_is_named(checkout, arithmetic, monkeypatch, tmp_path):
    checkout.commit(arithmetic)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    ended = checkout.fastci("doctor", "--cluster=sim")
    assert ended.status == 1
    assert "no-such-compiler is not on PATH" in rows(ended)["GPUs"]
    assert rows(ended)["torch"].startswith("ok: 2.")


def test_a_missing_interpreter_is_named(checkout):
    ended = checkout.fastci("doctor", "--python=nowhere")
    assert (ended.status, "--python" in rows(ended)["Project"]) == (1, True)


def test_without_the_modules_of_posix_all_loads_and_running_tests_is_refused(checkout, arithmetic):
    script = """if True:
        import importlib, os, pkgutil, signal, sys
        import git, github, numpy, psutil, rich.console, scipy.optimize, scipy.sparse.csgraph
        sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp"]))
        del signal.SIGHUP, signal.SIGKILL, os.fork, os.killpg, os.sched_getaffinity
        import fastci_action.cli, fastci_action.commands, fastci_hooks.collectives, forestcoll.cli
        for each in pkgutil.iter_modules(fastci_action.commands.__path__):
            importlib.import_module(f"fastci_action.commands.{each.name}")
        sys.platform = "win32"
        print([fastci_action.cli.main(each.split()) for each in ("cluster size --gpus 16", "record")])
        """
    checkout.commit(arithmetic)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.endswith("[0, 2]\n"), done.stderr
    assert "WSL" in done.stderr


def test_gpu_libraries_are_sorted_by_what_becomes_of_them(checkout):
    imports = "import triton\ndef f():\n    from xformers.ops import fmha\n    import apex"
    checkout.commit({"m.py": imports, "requirements.txt": "torch\nflash_attn>=2.1  # fast\n"})
    lines = checkout.fastci("doctor", "--cluster=sim").output.splitlines()
    found = {line.split()[2]: line for line in lines if "Library" in line}
    assert {name: line.split()[0] for name, line in found.items()} == {
        "apex:": "ok",
        "flash-attn:": "ok",
        "triton:": "ok",
        "xformers:": "note",
    }
    assert ("`try`" in found["apex:"], "`try`" in found["flash-attn:"]) == (True, False)

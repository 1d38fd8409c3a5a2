import pytest

from fastci_action.project.environment import INJECTED_PATH


@pytest.fixture
def shell(monkeypatch):
    monkeypatch.syspath_prepend(INJECTED_PATH)
    from _fastci.trace import shell

    return shell


@pytest.mark.parametrize(
    ("script", "is_hidden"),
    [
        ("python -I train.py", True),
        ("cd x && python3.11 \\\n -BE train.py", True),
        ('"${PYTHON:-python}" -S train.py', True),
        ("env -i python train.py", True),
        ("env -u PYTHONPATH python train.py", True),
        ("unset PYTHONPATH; python train.py", True),
        ("PYTHONPATH=src python train.py", True),
        ("bash -ec 'python -I train.py'", True),
        ("./isolated", True),
        ("make", True),
        ('export PYTHONPATH="src:$PYTHONPATH"; python train.py', False),
        ("python train.py -I include", False),
        ("python -Wignore::ImportWarning train.py | grep -E loss", False),
        ("# python -I train.py", False),
        ("$CC -I/usr/include a.c", False),
        ("sh run.sh", False),
    ],
)
def test_a_script_may_keep_the_recorder_from_python(shell, tmp_path, script, is_hidden):
    (tmp_path / "run.sh").write_text(script)
    (tmp_path / "isolated").write_text("#!/usr/bin/python3 -I\n")
    (tmp_path / "Makefile").write_text("all:\n\tpython -I train.py\n")
    commands = shell.commands_in(["sh", "run.sh"], str(tmp_path), set())
    assert any(map(shell.hides_python, commands)) == is_hidden

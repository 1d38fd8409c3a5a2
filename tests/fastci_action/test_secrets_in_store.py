"""Forks can read the store, so no guess at a secret may be checked against it."""

import shutil
import sqlite3
import zlib
from contextlib import closing
from hashlib import blake2b
from pathlib import Path

import msgspec
import pytest

from fastci_action.evidence.model import Snapshot
from fastci_action.evidence.store import FORMAT, Store

pytestmark = pytest.mark.usefixtures("quick_pytest")
SECRET = "hunter2secret"
PROJECT = {
    ".gitignore": ".env\n",
    ".github/workflows/ci.yml": "env: {MODEL: [small-one, large-one]}",
    "conftest.py": "import os\ndef pytest_configure(): os.getenv('GITHUB_SHA'), os.getenv('DB_URL')\n",
    "test_m.py": """\
        import os
        def test_variable(): assert os.environ["DB_URL"]
        def test_model(): assert os.environ["MODEL"]
        def test_ignored(): assert open(".env").read()
        def test_outside(): assert open("../outside").read()
        def test_untracked():
            import local
            assert local.password()
        def test_untracked_other():
            import local
            assert local.user()
        def test_other(): pass
        """,
}
LOCAL = f"def password(): return '{SECRET}'\ndef user(): return 'me'\n"


def everything_in(file):
    """Its bytes, free pages included, and what it keeps compressed."""
    with closing(sqlite3.connect(file)) as database:
        rows = database.execute("SELECT text FROM sources UNION SELECT outline FROM outlines")
        return file.read_bytes() + b"".join(zlib.decompress(each) for (each,) in rows)


def snapshots_in(file):
    with closing(sqlite3.connect(file)) as database:
        rows = database.execute("SELECT snapshot FROM suites ORDER BY id").fetchall()
    return [msgspec.json.decode(row, type=Snapshot) for (row,) in rows]


def due(checkout):
    """But for the tests of the untracked file, which is part of the change."""
    return {
        name for name in checkout.plan().decided("run") if not name.startswith("test_untracked")
    }


def test_secrets_are_compared_only_in_the_clone_that_recorded_them(checkout, monkeypatch):
    for name, value in {"DB_URL": SECRET, "MODEL": "small-one", "GITHUB_SHA": "a1"}.items():
        monkeypatch.setenv(name, value)
    checkout.commit(PROJECT)
    checkout.write({"local.py": LOCAL, ".env": SECRET, "../outside": SECRET})
    file, key = checkout.root / ".fastci/evidence.sqlite", checkout.root / ".git/fastci"
    assert checkout.fastci("record").status == 0
    (first,) = snapshots_in(file)
    for known in (SECRET, checkout.git("hash-object", "local.py")):
        assert known.encode() not in everything_in(file)

    monkeypatch.setenv("GITHUB_SHA", "b2")
    assert not due(checkout)
    checkout.edit("local.py", "'me'", "'you'")
    assert checkout.plan().decided("run") == {"test_untracked_other"}
    checkout.edit("local.py", "'you'", "'me'")

    shutil.rmtree(key)  # as in the next job of a CI
    assert due(checkout) == {"test_variable", "test_ignored", "test_outside"}
    monkeypatch.setenv("MODEL", "large-one")
    assert "test_model" in due(checkout)

    # Whoever has the store and the right guesses arrives at other fingerprints.
    assert checkout.fastci("record").status == 0
    (second,) = snapshots_in(file)
    outside = str(checkout.root.parent / "outside")
    for table, name in [
        ("variables", "DB_URL"),
        ("files", "local.py"),
        ("inputs", ".env"),
        ("inputs", outside),
    ]:
        assert getattr(first, table)[name] != getattr(second, table)[name]


@pytest.fixture
def of_format_1(checkout):
    """With an untracked file's source and a variable's hash, in a suite that is not recorded again."""
    file = checkout.root / ".fastci/evidence.sqlite"
    file.parent.mkdir()
    shutil.copy(Path(__file__).parents[1] / "formats/1/evidence.sqlite", file)
    (snapshot,) = snapshots_in(file)
    short_hash = blake2b(ascii(SECRET).encode(), digest_size=3).hexdigest()
    snapshot.variables["DB_URL"], snapshot.files["local.py"] = short_hash, "f" * 40
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("PRAGMA secure_delete = OFF")
        database.execute("UPDATE suites SET snapshot = ?", [msgspec.json.encode(snapshot)])
        for digest, text in ("f" * 40, LOCAL), ("e" * 40, SECRET * 5000):
            row = [digest, zlib.compress(text.encode(), level=0)]
            database.execute("INSERT INTO sources VALUES (?, ?)", row)
        database.execute("DELETE FROM sources WHERE hash = ?", ["e" * 40])
    return file, [SECRET, f'"{short_hash}"', "f" * 40]


def test_the_next_recording_scrubs_format_1_and_keeps_its_evidence(checkout, of_format_1):
    file, leaks = of_format_1
    assert all(each.encode() in file.read_bytes() for each in leaks)
    with closing(Store(file.parent)) as store:
        (suite,) = store.recorded_suites()
    with closing(Store(file.parent, suite)) as store:
        before = store.evidence().tests, store.history()
        library = store.source(store.evidence().snapshot.files["lib.py"])

    checkout.commit({"lib.py": library, "test_new.py": "def test_new(): pass"})
    assert checkout.fastci("record", "--", "test_new.py").status == 0
    assert not [each for each in leaks if each.encode() in everything_in(file)]
    with closing(Store(file.parent, suite)) as store:
        assert (store.evidence().tests, store.history()) == before
        assert store.source(store.evidence().snapshot.files["lib.py"]) == library
    with closing(sqlite3.connect(file)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (FORMAT,)


def test_arguments_tell_suites_apart_without_their_secrets(checkout, monkeypatch):
    options = "".join(f"    parser.addoption('--{name}')\n" for name in ("db", "hub-token", "auth"))
    files = {"conftest.py": f"def pytest_addoption(parser):\n{options}"}
    checkout.commit({**files, "test_m.py": "def test_it(): pass"})
    monkeypatch.setenv("DB_PASSWORD", SECRET)

    def arguments(auth):
        return "--", f"--db=me:{SECRET}", "--hub-token", "in0no0variable", "--auth", auth

    part = checkout.root.parent / "part"
    assert checkout.fastci("record", "--shard", "1/1", "--part", part, *arguments("a")).status == 0
    assert checkout.fastci("merge", part).status == 0
    for file in (*part.rglob("*.*"), checkout.root / ".fastci/evidence.sqlite"):
        assert SECRET.encode() not in file.read_bytes()
        assert b"in0no0variable" not in file.read_bytes()
    assert checkout.plan(*arguments("a")).decided("unaffected") == {"test_it"}
    assert checkout.plan(*arguments("b")).decided("run") == {"test_it"}


def test_a_parameter_goes_by_the_name_of_the_variable_whose_secret_it_holds(checkout, monkeypatch):
    test = """\
        import os, pytest, lib
        @pytest.mark.parametrize("url", ["postgres", f"db/{os.environ['DB_PASSWORD']}"], ids=str)
        def test_it(url): assert lib.connect(url) and "$" not in url
        """
    monkeypatch.setenv("DB_PASSWORD", SECRET)
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    checkout.record({"test_m.py": test, "lib.py": "def connect(url): return url"})
    assert SECRET.encode() not in everything_in(checkout.root / ".fastci/evidence.sqlite")
    checkout.edit("lib.py", "return url", "return url * 2")
    outcomes = {name: each["outcome"] for name, each in checkout.run("--no-prune").tests.items()}
    assert outcomes == {"test_it[***]": "passed", "test_it[db/${DB_PASSWORD}]": "passed"}

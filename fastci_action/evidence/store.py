"""The SQLite file that keeps evidence and failure history. docs/formats.md describes it."""

import secrets
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from functools import cache
from hashlib import blake2b
from itertools import count
from pathlib import Path
from typing import TypeVar

from msgspec import DecodeError, json
from msgspec.structs import replace

from fastci_action.errors import UserError
from fastci_action.evidence.model import (
    Actor,
    Calibration,
    Evidence,
    Function,
    History,
    Recording,
    Snapshot,
    Suite,
    Use,
)
from fastci_action.evidence.sealing import as_stored, scrubbed
from fastci_action.source.lines import packed, unpacked

# 2: the same tables. Uncommitted source is left out, and uses have kinds that 1 would pass over.
FORMAT = 2
_APPLICATION = int.from_bytes(b"FsCI", "big")
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS suites (id INTEGER PRIMARY KEY, suite BLOB UNIQUE, snapshot BLOB);
CREATE TABLE IF NOT EXISTS actors (
    suite INTEGER, id INTEGER, kind TEXT, name TEXT, line INTEGER, recording BLOB,
    PRIMARY KEY (suite, id)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS paths (id INTEGER PRIMARY KEY, path TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS uses (
    suite INTEGER, path INTEGER, actor INTEGER, how TEXT, lines BLOB, contexts BLOB,
    PRIMARY KEY (suite, path, actor, how)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS calls (
    suite INTEGER, path INTEGER, line INTEGER, caller_path INTEGER, caller_line INTEGER,
    PRIMARY KEY (suite, path, line, caller_path, caller_line)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS calibrations (
    suite INTEGER, test TEXT, calibration BLOB, PRIMARY KEY (suite, test)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS history (
    suite INTEGER, test TEXT, history BLOB, PRIMARY KEY (suite, test)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS sources (hash TEXT PRIMARY KEY, text BLOB);
CREATE TABLE IF NOT EXISTS outlines (
    hash TEXT, analyser TEXT, outline BLOB, PRIMARY KEY (hash, analyser)
);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {FORMAT};
COMMIT;
"""

_OF_DAMAGED_ROWS = (DecodeError, zlib.error, UnicodeDecodeError, KeyError, TypeError)

Value = TypeVar("Value")


class UnusableStore(UserError):
    """The file is damaged or is not this FastCI's, so `run` runs every test."""


class _ByPath(Mapping[str, Value]):
    def __init__(self, paths: Callable[[], list[str]], read: Callable[[str], Value]) -> None:
        self._paths, self._read = paths, cache(read)

    def __getitem__(self, path: str) -> Value:
        return self._read(path)

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths())

    def __len__(self) -> int:
        return len(self._paths())


class Store:
    """One suite's part of the file. Every write is one transaction."""

    def __init__(self, folder: Path, suite: Suite | None = None) -> None:
        self.file = folder / "evidence.sqlite"
        self._keys = json.encode(suite and as_stored(suite)), json.encode(suite)  # as in format 1
        self._connection: sqlite3.Connection | None = None
        self.problem = ""  # while there is one, it reads as if there were no file
        self._is_newer = False

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    # Reading

    def evidence(self) -> Evidence | None:
        with self._reading() as database:
            query = "SELECT id, snapshot FROM suites WHERE suite IN (?, ?) AND snapshot IS NOT NULL"
            found = database and database.execute(query, self._keys).fetchone()
            if not database or not found:
                return None
            suite, actors, tests = found[0], {}, {}
            decode = json.Decoder(Recording).decode
            query = "SELECT id, kind, name, line, recording FROM actors WHERE suite = ? ORDER BY id"
            for number, kind, name, line, recording in database.execute(query, [suite]):
                actors[number] = Actor(kind, name, line)
                if recording:
                    tests[name] = decode(recording)
            query = "SELECT test, calibration FROM calibrations WHERE suite = ?"
            rows = database.execute(query, [suite])
            return Evidence(
                snapshot=json.decode(found[1], type=Snapshot),
                tests=tests,
                calibrations={test: json.decode(each, type=Calibration) for test, each in rows},
                uses=_ByPath(self._paths, lambda path: self._uses(suite, path, actors)),
                calls=_ByPath(self._paths, lambda path: self._calls(suite, path)),
                files_used_by=lambda wanted: self._files(
                    suite, [n for n, a in actors.items() if a in wanted]
                ),
            )

    def _paths(self) -> list[str]:
        return self._column("SELECT path FROM paths")

    def _files(self, suite: int, actors: list[int]) -> list[str]:
        query = """SELECT path FROM paths WHERE id IN (
            SELECT path FROM uses WHERE suite = ? AND actor IN (SELECT value FROM json_each(?)))"""
        return self._column(query, suite, str(actors)) if actors else []

    def outlined(self, analyser: str) -> set[str]:
        return set(self._column("SELECT hash FROM outlines WHERE analyser = ?", analyser))

    def _column(self, query: str, *keys: object) -> list[str]:
        with self._reading() as database:
            return [value for (value,) in database.execute(query, keys)] if database else []

    def _uses(self, suite: int, path: str, actors: Mapping[int, Actor]) -> list[Use]:
        query = """SELECT actor, how, lines, contexts FROM uses JOIN paths ON id = uses.path
            WHERE suite = ? AND paths.path = ?"""
        decode = json.Decoder(tuple[tuple[int, int], ...]).decode
        with self._reading() as database:
            assert database
            return [
                Use(actors[actor], how, unpacked(lines), decode(contexts))
                for actor, how, lines, contexts in database.execute(query, [suite, path])
            ]

    def _calls(self, suite: int, path: str) -> list[tuple[int, Function]]:
        query = """SELECT line, caller.path, caller_line FROM calls
            JOIN paths callee ON callee.id = calls.path
            JOIN paths caller ON caller.id = caller_path WHERE suite = ? AND callee.path = ?"""
        with self._reading() as database:
            assert database
            rows = database.execute(query, [suite, path])
            return [(line, Function(*caller)) for line, *caller in rows]

    def recorded_suites(self) -> list[Suite]:
        with self._reading() as database:
            query = "SELECT suite FROM suites WHERE snapshot IS NOT NULL"
            rows = database.execute(query) if database else ()
            return [json.decode(suite, type=Suite) for (suite,) in rows]

    def source(self, digest: str) -> bytes | None:
        return self._unpacked("SELECT text FROM sources WHERE hash = ?", digest)

    def outline(self, digest: str, analyser: str) -> bytes | None:
        query = "SELECT outline FROM outlines WHERE hash = ? AND analyser = ?"
        return self._unpacked(query, digest, analyser)

    def _unpacked(self, query: str, *keys: str) -> bytes | None:
        with self._reading() as database:
            found = database and database.execute(query, keys).fetchone()
            return zlib.decompress(found[0]) if found else None

    def history(self) -> dict[str, History]:
        """Of the tests that have any."""
        query = """SELECT test, history FROM history JOIN suites ON id = history.suite
            WHERE suites.suite IN (?, ?)"""
        with self._reading() as database:
            rows = database.execute(query, self._keys) if database else ()
            return {test: json.decode(history, type=History) for test, history in rows}

    # Writing

    def save(
        self,
        evidence: Evidence,
        sources: Mapping[str, bytes],
        outlines: Mapping[str, bytes],
        analyser: str,
        hashes_at: Callable[[str], Set[str]] = lambda _: frozenset(),
    ) -> None:
        """Replaces the suite's evidence. `sources` and `outlines` are keyed by content hash.

        `hashes_at` gives those of a commit's files, which alone are kept of what format 1 stored.
        """
        actors: dict[Actor, int] = defaultdict(lambda: len(actors))
        for test in evidence.tests:
            actors[Actor("test", test)] = len(actors)
        with self._writing() as (database, suite):
            for table in ("actors", "uses", "calls", "calibrations"):
                database.execute(f"DELETE FROM {table} WHERE suite = ?", [suite])
            snapshot = json.encode(evidence.snapshot)
            database.execute("UPDATE suites SET snapshot = ? WHERE id = ?", [snapshot, suite])
            named = {*evidence.uses, *evidence.calls}
            database.executemany("INSERT OR IGNORE INTO paths(path) VALUES (?)", zip(named))
            paths = dict(database.execute("SELECT path, id FROM paths"))
            database.executemany(
                "INSERT INTO uses VALUES (?, ?, ?, ?, ?, ?)",
                (
                    (suite, paths[path], actors[actor], how, packed(lines), json.encode(contexts))
                    for path, uses in evidence.uses.items()
                    for actor, how, lines, contexts in uses
                ),
            )
            database.executemany(
                "INSERT INTO calls VALUES (?, ?, ?, ?, ?)",
                (
                    (suite, paths[path], line, paths[caller.path], caller.line)
                    for path, calls in evidence.calls.items()
                    for line, caller in calls
                ),
            )
            recordings = {Actor("test", k): json.encode(v) for k, v in evidence.tests.items()}
            database.executemany(
                "INSERT INTO actors VALUES (?, ?, ?, ?, ?, ?)",
                (
                    (suite, number, *actor, recordings.get(actor))
                    for actor, number in actors.items()
                ),
            )
            _set_rows(database, "calibrations", suite, evidence.calibrations)
            database.executemany(
                "INSERT OR IGNORE INTO sources VALUES (?, ?)",
                ((digest, zlib.compress(text)) for digest, text in sources.items()),
            )
            database.executemany(
                "INSERT OR IGNORE INTO outlines VALUES (?, ?, ?)",
                ((digest, analyser, zlib.compress(text)) for digest, text in outlines.items()),
            )
            _scrub(database, suite, {*evidence.snapshot.files.values()}, hashes_at)
            _drop_unused_sources(database)
            database.execute(f"PRAGMA user_version = {FORMAT}")
        with self._reading() as opened:
            assert opened
            opened.execute("VACUUM")  # free pages keep what was deleted

    def take_from(self, other: "Store") -> None:
        """Adds its sources and outlines, and puts its history in the place of this one's."""
        history = other.history()
        with self._writing() as (database, suite), other._reading() as source:
            database.execute("DELETE FROM history WHERE suite = ?", [suite])
            _set_rows(database, "history", suite, history)
            for table, values in (("sources", "?, ?"), ("outlines", "?, ?, ?")) if source else ():
                assert source
                rows = source.execute(f"SELECT * FROM {table}")
                database.executemany(f"INSERT OR IGNORE INTO {table} VALUES ({values})", rows)

    def set_calibrations(self, calibrations: Mapping[str, Calibration | None]) -> None:
        with self._writing() as (database, suite):
            _set_rows(database, "calibrations", suite, calibrations)

    def add_history(self, runs: Mapping[str, History]) -> None:
        with self._writing() as (database, suite):
            earlier, blank = self.history(), History()
            later = {test: earlier.get(test, blank).then(run) for test, run in runs.items()}
            rows = {test: None if each == blank else each for test, each in later.items()}
            _set_rows(database, "history", suite, rows)

    def check(self) -> None:
        """Reads every page, and notes any `problem`."""
        try:
            if self._column("PRAGMA quick_check") not in ([], ["ok"]):
                self.problem = f"{self.file} is damaged"
        except UnusableStore as error:
            self.problem = str(error)

    def set_aside(self) -> Path:
        """Under a name that no earlier such file has. A later FastCI's store stays in place."""
        if self._is_newer:
            raise UserError(f"{self.problem}. Upgrade FastCI, or name another folder with --store.")
        self.close()
        self.problem = ""
        names = (self.file.with_suffix(".unusable" + f"-{n}" * (n > 1)) for n in count(1))
        return self.file.rename(next(name for name in names if not name.exists()))

    # The connection

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection | None]:
        try:
            yield self._connect() if self.file.exists() and not self.problem else None
        except (sqlite3.DatabaseError, *_OF_DAMAGED_ROWS) as error:
            is_damage = str(error).startswith(("no such", "Could not decode", "unsupported file"))
            if isinstance(error, sqlite3.OperationalError) and not is_damage:  # as on a full disk
                raise UserError(f"cannot use {self.file}: {error}") from error
            raise UnusableStore(f"{self.file} is damaged ({error})") from error

    @contextmanager
    def _writing(self) -> Iterator[tuple[sqlite3.Connection, int]]:
        make_folder(self.file.parent)
        self.file.touch()
        with self._reading() as database:
            assert database
            with database:
                key = self._keys[:1]
                database.execute(
                    "UPDATE OR IGNORE suites SET suite = ? WHERE suite = ?", self._keys
                )
                database.execute("INSERT OR IGNORE INTO suites(suite) VALUES (?)", key)
                found = database.execute("SELECT id FROM suites WHERE suite = ?", key)
                yield database, found.fetchone()[0]

    def _connect(self) -> sqlite3.Connection:
        if not self._connection:
            self._connection = sqlite3.connect(self.file, timeout=60)
            try:
                self._check_format(self._connection)
            except BaseException:
                self.close()
                raise
        return self._connection

    def _check_format(self, database: sqlite3.Connection) -> None:
        application, version, tables = database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not tables:
            database.executescript(_SCHEMA)
        elif application != _APPLICATION:
            raise UnusableStore(f"{self.file} is not FastCI's")
        elif not 1 <= version <= FORMAT:
            self._is_newer = version > FORMAT
            raise UnusableStore(f"{self.file} has format {version}, and this FastCI reads {FORMAT}")


def make_folder(folder: Path) -> Path:
    """A new one hides itself from git."""
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
    return folder


def _set_rows(
    database: sqlite3.Connection, table: str, suite: int, by_test: Mapping[str, object]
) -> None:
    """None deletes a row."""
    keys = ((suite, test) for test in by_test)
    database.executemany(f"DELETE FROM {table} WHERE suite = ? AND test = ?", keys)
    rows = ((suite, test, json.encode(each)) for test, each in by_test.items() if each is not None)
    database.executemany(f"INSERT INTO {table} VALUES (?, ?, ?)", rows)


def _scrub(
    database: sqlite3.Connection, saved: int, public: Set[str], hashes_at: Callable[[str], Set[str]]
) -> None:
    """Takes all that could confirm a secret out of the suites that were recorded in format 1."""
    key = secrets.token_bytes(32)

    def rekeyed(contexts: bytes) -> bytes:
        """They hash short strings, and only their equality counts."""
        pairs = json.decode(contexts, type=list[tuple[int, int]])
        hashed = ((line, blake2b(b"%d" % each, key=key, digest_size=4)) for line, each in pairs)
        return json.encode(sorted((line, int(each.hexdigest(), 16)) for line, each in hashed))

    database.create_function("rekeyed", 1, rekeyed)
    rows = database.execute("SELECT id, snapshot FROM suites WHERE snapshot IS NOT NULL")
    for suite, row in rows.fetchall():
        snapshot = json.decode(row, type=Snapshot)
        if not snapshot.is_sealed:
            # Merging needs no checkout, so the files of a part of format 1 wait for a recording.
            snapshot = scrubbed(snapshot, public | hashes_at(snapshot.commit))
            row = json.encode(replace(snapshot, is_sealed=suite != saved))
            database.execute("UPDATE suites SET snapshot = ? WHERE id = ?", [row, suite])
            query = "UPDATE uses SET contexts = rekeyed(contexts) WHERE suite = ?"
            database.execute(query, [suite])


def _drop_unused_sources(database: sqlite3.Connection) -> None:
    rows = database.execute("SELECT snapshot FROM suites WHERE snapshot IS NOT NULL")
    used = {each for (row,) in rows for each in json.decode(row, type=Snapshot).files.values()}
    stored = database.execute("SELECT hash FROM sources UNION SELECT hash FROM outlines")
    unused = {digest for (digest,) in stored} - used
    for table in ("sources", "outlines"):
        database.executemany(f"DELETE FROM {table} WHERE hash = ?", zip(unused))

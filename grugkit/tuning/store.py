"""Generations and finished runs in one SQLite file. docs/formats.md describes it."""

import contextlib
import itertools
import json
import os
import sqlite3
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

DEFAULT_PATH = ".grugkit/store.sqlite"
FORMAT_VERSION = 1
WRITING_SHARE = 0.02  # of a sweep's time
LONGEST_WAIT = 2.0  # seconds for which a finished generation may stay unwritten
APPLICATION_ID = 0x67727567  # "grug"
SCHEMA = (
    "CREATE TABLE generations (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID",
    "CREATE TABLE judged (example TEXT, candidate TEXT, PRIMARY KEY (example, candidate)) WITHOUT ROWID",
    "CREATE TABLE runs (number INTEGER PRIMARY KEY, name TEXT, finished TEXT NOT NULL, record TEXT NOT NULL)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class StoreError(OSError, ValueError):
    """The store cannot be read or written."""


class Store:
    """An open store. Every write is one transaction, so a kill loses only that, and processes can share a file."""

    def __init__(self, path: str | os.PathLike | None, create: bool = True) -> None:
        self.path = None
        if path is not None:
            self.path = Path(path).expanduser().resolve()
            if self.path.is_dir():
                raise StoreError(f"the store must be a file, and {path} is a folder; try {self.path / 'store.sqlite'}")
            if not self.path.exists():
                if not create:
                    raise FileNotFoundError(f"there is no store at {path}")
                _create_file(self.path)
        with self._explained():
            self._db = sqlite3.connect(
                self.path or ":memory:", timeout=120, isolation_level=None, check_same_thread=False
            )
            weakref.finalize(self, self._db.close)
            if self._is_new():
                self._create_tables()
            self._check()

    def _create_tables(self) -> None:
        with self._writing():
            if not self._is_new():  # another process was quicker
                return
            for statement in SCHEMA:
                self._db.execute(statement)

    def _value(self, query: str) -> Any:
        return self._db.execute(query).fetchone()[0]

    def _has_table(self, name: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone())

    def _is_new(self) -> bool:
        return not self._value("SELECT count(*) FROM sqlite_master") and not self._value("PRAGMA user_version")

    def _check(self) -> None:
        if self._value("PRAGMA application_id") != APPLICATION_ID:
            raise StoreError(f"{self.path} is another program's database, and was left untouched; pass another store=")
        version = self._value("PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise StoreError(
                f"{self.path} has format version {version}, newer than the {FORMAT_VERSION} that this grugkit reads. "
                "It was left untouched; upgrade grugkit, or pass another store=."
            )
        fault = self._value("PRAGMA quick_check(1)")
        if fault != "ok":
            raise sqlite3.DatabaseError(fault)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns SQLite's errors into ones that give the cause and the fix."""
        try:
            yield
        except (sqlite3.DatabaseError, json.JSONDecodeError) as error:
            if self.path and not self.path.exists():
                raise StoreError(
                    f"the store {self.path} was deleted or moved while in use, and what it held went with it. Run the "
                    "same call again to start anew, with store= a place that nothing cleans up."
                ) from None
            if isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
                raise StoreError(
                    f"cannot use the store {self.path}: {error}. What it holds is safe. Check the disk's free space "
                    "and the file's permissions, then run the same call again to go on; or pass another store=."
                ) from None
            raise StoreError(
                f"{self.path} is damaged or is not a grugkit store ({error}). It was left untouched; "
                "restore a copy, or pass another store=."
            ) from None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self._explained():
            try:
                self._db.execute("BEGIN IMMEDIATE")
                yield
                self._db.commit()
            finally:
                self._db.rollback()

    def _select(self, query: str, values: Iterable[str]) -> Iterator[Any]:
        """Run a query whose `{}` takes a list, a part of the list at a time."""
        rest = iter(values)
        while part := list(itertools.islice(rest, 500)):
            yield from self._db.execute(query.format(",".join("?" * len(part))), part).fetchall()

    def generations(self, keys: Iterable[str]) -> dict[str, Any]:
        with self._explained():
            rows = self._select("SELECT * FROM generations WHERE key IN ({})", keys)
            return {key: json.loads(value) for key, value in rows}

    def add_generations(self, values: Mapping[str, Any]) -> None:
        with self._writing():
            rows = [(key, json.dumps(value, separators=(",", ":"))) for key, value in values.items()]
            self._db.executemany("INSERT OR IGNORE INTO generations VALUES (?, ?)", rows)

    @contextlib.contextmanager
    def writer(self) -> Iterator["GenerationWriter"]:
        writer = GenerationWriter(self)
        try:
            yield writer
        finally:
            writer.write()

    def scores(self, keys: Iterable[str]) -> dict[str, float]:
        with self._explained():
            if not self._has_table("scores"):
                return {}
            return dict(self._select("SELECT * FROM scores WHERE key IN ({})", keys))

    def add_scores(self, values: Mapping[str, float]) -> None:
        """Store scores. Their table is made on first use, and a release that does not know it ignores it."""
        with self._writing():
            self._db.execute("CREATE TABLE IF NOT EXISTS scores (key TEXT PRIMARY KEY, value REAL) WITHOUT ROWID")
            self._db.executemany("INSERT OR IGNORE INTO scores VALUES (?, ?)", values.items())

    def probe_answers(self, server: str) -> list[Any]:
        """What this server has answered to the prompt that identifies it, the latest first."""
        with self._explained():
            if not self._has_table("probes"):
                return []
            rows = self._db.execute("SELECT answer FROM probes WHERE server = ? ORDER BY rowid DESC", (server,))
            return [json.loads(answer) for (answer,) in rows]

    def add_probe_answer(self, server: str, answer: Any) -> None:
        with self._writing():
            self._db.execute("CREATE TABLE IF NOT EXISTS probes (server TEXT, answer TEXT, UNIQUE (server, answer))")
            self._db.execute("INSERT OR REPLACE INTO probes VALUES (?, ?)", (server, json.dumps(answer)))

    def note_judged(self, examples: list[str], tested: str, metric: str | None = None) -> list[str]:
        """Record that these examples judged a setting by a metric, and return the setting of each other try.

        A try that was stored without its metric matches any.
        """
        this_try = tested if metric is None else f"{tested} {metric}"
        with self._writing():
            rows = self._select("SELECT DISTINCT candidate FROM judged WHERE example IN ({})", examples)
            earlier = {row[0] for row in rows}
            if tested in earlier:
                this_try = tested
            self._db.executemany("INSERT OR IGNORE INTO judged VALUES (?, ?)", [(key, this_try) for key in examples])
        return [other.partition(" ")[0] for other in earlier - {this_try}]

    def save_run(self, record: Mapping[str, Any], name: str | None, number: int | None) -> int:
        with self._writing():
            values = (number, name, json.dumps(record, separators=(",", ":"), default=str))
            cursor = self._db.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, datetime('now'), ?)", values)
        return int(cursor.lastrowid or 0)

    def runs(self) -> list[tuple[int, str | None, str]]:
        """Each run's number, its name and when it finished, the latest first."""
        with self._explained():
            return self._db.execute("SELECT number, name, finished FROM runs ORDER BY number DESC").fetchall()

    def runs_with_servers(self) -> list[int]:
        """The numbers of the runs that confirmed a setting on a server, the latest first."""
        query = 'SELECT number FROM runs WHERE instr(record, \'"served":{"\') ORDER BY number DESC'
        with self._explained():
            return [row[0] for row in self._db.execute(query)]

    def run(self, which: int | str | None) -> tuple[int, dict[str, Any]]:
        """The number and the record of the latest run with this number or name, or of the latest of all."""
        runs = self.runs()
        if not runs:
            raise LookupError(f"{self.path} holds no finished run; call the same sweep again to finish it")
        if isinstance(which, str) and which.isdecimal() and all(name != which for _, name, _ in runs):
            which = int(which)
        for number, name, finished in runs:
            if which is None or which in (number, name):
                with self._explained():
                    (record,) = self._db.execute("SELECT record FROM runs WHERE number = ?", (number,)).fetchone()
                    return number, json.loads(record) | {"finished": finished}
        listed = []
        for number, name, finished in runs[:20]:
            title = f"{number} {name!r}" if name else number
            listed.append(f"{title} ({finished} UTC)")
        raise LookupError(f"{self.path} has no run {which!r}. Its runs are: {'; '.join(listed)}")


class GenerationWriter:
    """Writes each generation at once, unless writing is so slow that it would hold up the sweep."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unwritten: dict[str, Any] = {}
        self._due = 0.0

    def add(self, key: str, record: Any) -> None:
        self._unwritten[key] = record
        self.write_if_due()

    def write_if_due(self) -> None:
        start = time.monotonic()
        if self._unwritten and start >= self._due:
            self.write()
            seconds = time.monotonic() - start
            self._due = start + min(seconds / WRITING_SHARE, LONGEST_WAIT)

    def write(self) -> None:
        if self._unwritten:
            self._store.add_generations(self._unwritten)
            self._unwritten.clear()


def _create_file(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        raise StoreError(
            f"cannot create the store {path}: {error.strerror}. Pass store= (--store) a path that you can write to, "
            "or store=None to keep nothing.",
        ) from None

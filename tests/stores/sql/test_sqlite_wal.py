"""On a SQLite with the WAL-reset bug, no checkpoint of ours can meet a commit."""

import contextlib
import sqlite3
from pathlib import Path

import pytest
import sqlalchemy as sa

from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects import sqlite, sqlite_file

pytestmark = pytest.mark.stores("sqlite")
ROW = 500_000


@pytest.fixture
def file(url):
    return Path(sa.make_url(url).database)


@pytest.fixture
def db(url, monkeypatch):
    monkeypatch.setattr(sqlite, "has_reset_bug", lambda _: True)
    monkeypatch.setattr(sqlite_file, "_LOOK_EVERY", 0)
    with contextlib.closing(Database(url, 60)) as db:
        db.for_caller(lambda conn: conn.execute("CREATE TABLE blobs (data BLOB)"))
        yield db


@pytest.fixture
def rival(db, file):
    with contextlib.closing(sqlite3.connect(file, timeout=0, isolation_level=None)) as rival:
        yield rival


def write(conn, size=ROW):
    conn.execute(f"INSERT INTO blobs VALUES (zeroblob({size}))")


def log_size(file):
    return Path(f"{file}-wal").stat().st_size


def test_the_log_stays_small_and_nobody_can_commit_during_a_checkpoint(db, file, rival):
    checkpoints, sizes = [], []

    @sa.event.listens_for(db.dialect.engine, "before_cursor_execute")
    @sa.event.listens_for(db.dialect.engine, "after_cursor_execute")
    def try_to_commit(_connection, _cursor, statement, *_):
        if "wal_checkpoint" in statement:
            with pytest.raises(sqlite3.OperationalError, match="locked"):
                rival.execute("DELETE FROM blobs")
            checkpoints.append(statement)

    for _ in range(30):
        db.for_caller(write)
        sizes.append(log_size(file))

    assert len(checkpoints) == 2 * 3
    assert max(sizes) < sqlite_file.MAX_LOG + 2 * ROW
    assert rival.execute("SELECT count(*) FROM blobs").fetchall() == [(30,)]


def test_a_log_that_the_host_has_restarted_is_not_taken_for_full(db, file, rival):
    db.for_caller(lambda conn: write(conn, sqlite_file.MAX_LOG + 10_000))
    rival.execute("INSERT INTO blobs VALUES (1)")
    assert log_size(file) > sqlite_file.MAX_LOG

    statements = []
    sa.event.listen(db.dialect.engine, "before_cursor_execute", lambda *a: statements.append(a[2]))
    checkpointed = []
    for _ in range(sqlite_file.MAX_LOG // ROW):
        db.for_caller(write)
        checkpointed.append(any("wal_checkpoint" in statement for statement in statements))

    assert checkpointed == [False] * 7 + [True]


def test_a_busy_lock_puts_the_checkpoint_off_and_costs_the_write_nothing(db, file, rival):
    def write_and_lose_the_lock(conn):
        write(conn, 2 * sqlite_file.MAX_LOG)
        rival.execute("BEGIN IMMEDIATE")

    before = file.stat().st_size
    db.for_caller(write_and_lose_the_lock)
    assert file.stat().st_size == before  # so SQLite made no checkpoint of its own either

    rival.execute("ROLLBACK")
    db.for_caller(write)
    db.for_caller(write)
    assert log_size(file) <= sqlite_file.MAX_LOG
    assert db.for_caller(lambda conn: conn.rows("PRAGMA busy_timeout")) == [(60_000,)]


@pytest.mark.parametrize(
    ("version", "said"),
    [
        *((version, True) for version in ("3.40.1", "3.44.5", "3.45.9", "3.50.6", "3.51.2")),
        *((version, False) for version in ("3.44.6", "3.50.7", "3.51.3", "3.53.0")),
    ],
)
def test_check_names_the_version_and_whether_it_has_the_bug(cli, url, monkeypatch, version, said):
    monkeypatch.setattr(sqlite3, "sqlite_version", version)
    monkeypatch.setattr(sqlite3, "sqlite_version_info", tuple(map(int, version.split("."))))
    status, output, _ = cli("check", "--connection", url)

    assert (status, f"SQLite {version}" in output, "WAL-reset" in output) == (0, True, said)

"""The database, on SQLite or PostgreSQL: migrated when opened, and used a transaction at a time.

On both, writers take turns and a reader sees one snapshot. So what a change reads stays true until
it commits, and no query in this package needs to reason about locks.
"""

import logging
import sqlite3
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError

from spellproof.host.complaint import Complaint
from spellproof.host.files import private_folder
from spellproof.protocol.faults import SetupError, ValidatorFault

log = logging.getLogger(__name__)

FILE_NAME = "spellproof.db"
# Of the latest migration. A database that is there already is opened without loading Alembic.
REVISION = "0001"
# How long a write waits for another process's transaction before it counts as failed.
LOCK_SECONDS = 10
# How long a daemon waits for its database server when it starts.
START_SECONDS = 60

_P = ParamSpec("_P")
_T = TypeVar("_T")


class StoreError(ValidatorFault):
    """Callers may see the message. Only the operator sees `cause`, which can name hosts."""

    def __init__(self, error: DBAPIError) -> None:
        super().__init__("the validator cannot use its store", code="store_unavailable")
        # The driver's first line: the rest, and SQLAlchemy's words, can quote a row's values.
        self.cause = str(error.orig).partition("\n")[0]


@dataclass(frozen=True)
class Database:
    engine: Engine
    begin_read: str
    begin_write: str

    @classmethod
    def open(
        cls, state: Path, url: str | None = None, *, create: bool = True, patient: bool = False
    ) -> Self:
        """The PostgreSQL database at `url`, or else the SQLite file in the state folder.

        A daemon is `patient`, as it may start while its database server restarts.
        """
        database = cls._postgresql(url) if url else cls._sqlite(state, create=create)
        deadline = time.monotonic() + (START_SECONDS if patient and url else 0)
        complaint = Complaint(log, f"waiting for {database.name}")
        while True:
            try:
                database.write(_migrate, database.name)
                return database
            except StoreError as error:
                if time.monotonic() >= deadline:
                    raise SetupError(f"cannot open {database.name}: {error.cause}") from None
                complaint.make(error.cause)
                time.sleep(0.5)

    @property
    def name(self) -> str:
        url = self.engine.url
        return f"the database {url.database}" + (f" on {url.host}" if url.host else "")

    def read(
        self, query: Callable[Concatenate[Connection, _P], _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        return self._run(self.begin_read, lambda db: query(db, *args, **kwargs))

    def write(
        self, change: Callable[Concatenate[Connection, _P], _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        return self._run(self.begin_write, lambda db: change(db, *args, **kwargs))

    def close(self) -> None:
        self.engine.dispose()

    def _run(self, begin: str, function: Callable[[Connection], _T]) -> _T:
        try:
            with self.engine.begin() as connection:
                connection.exec_driver_sql(begin)
                return function(connection)
        except DBAPIError as error:
            raise StoreError(error) from None

    @classmethod
    def _sqlite(cls, state: Path, *, create: bool) -> Self:
        path = state / FILE_NAME
        if not path.exists():
            if not create:
                raise SetupError(f"{state} holds no database; name the folder with --state")
            try:
                private_folder(state)
                path.touch(mode=0o600)  # SQLite gives its journal files the same mode
            except OSError as error:
                raise SetupError(f"cannot make {path}: {error.strerror}") from None
        url = URL.create("sqlite", database=str(path))
        engine = create_engine(url, connect_args={"timeout": LOCK_SECONDS}, max_overflow=-1)

        @event.listens_for(engine, "connect")
        def configure(connection: sqlite3.Connection, _: object) -> None:
            connection.isolation_level = None  # transactions are begun above
            connection.execute("PRAGMA page_size=8192")  # of a new file: evidence is large
            for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
                connection.execute(f"PRAGMA {pragma}")
            connection.execute("PRAGMA secure_delete=ON")  # a deleted prompt is overwritten

        return cls(engine, "BEGIN", "BEGIN IMMEDIATE")

    @classmethod
    def _postgresql(cls, given: str) -> Self:
        try:
            url = make_url(given)
        except (ArgumentError, ValueError):
            url = URL.create("unreadable")
        if url.get_backend_name() not in ("postgresql", "postgres"):
            raise SetupError("the database URL has the form postgresql://USER:PASSWORD@HOST/NAME")
        waits = {"connect_timeout": LOCK_SECONDS, "tcp_user_timeout": 3000 * LOCK_SECONDS}
        try:
            url = url.set(drivername="postgresql+psycopg")
            engine = create_engine(url, connect_args=waits, pool_pre_ping=True, max_overflow=-1)
        except ImportError:
            raise SetupError("PostgreSQL needs the extra: pip install '.[postgres]'") from None
        return cls(
            engine,
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY",
            # A writer that freezes loses its turn before the others give up on theirs.
            f"SET LOCAL lock_timeout = '{LOCK_SECONDS}s';"
            f"SET LOCAL idle_in_transaction_session_timeout = '{LOCK_SECONDS / 2}s';"
            "SELECT pg_advisory_xact_lock(hashtext('spellproof'))",
        )


def _migrate(db: Connection, name: str) -> None:
    versioned = inspect(db).has_table("alembic_version")
    if versioned and db.scalar(text("SELECT version_num FROM alembic_version")) == REVISION:
        return
    from alembic import command, config, util

    alembic = config.Config(attributes={"connection": db})
    alembic.set_main_option("script_location", "spellproof.validator.store:migrations")
    try:
        command.upgrade(alembic, REVISION)
    except util.CommandError as error:
        raise SetupError(f"{name} was written by a later version: {error}") from None

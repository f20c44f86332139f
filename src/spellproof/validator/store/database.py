"""The database: opened private to the user, migrated, and used one transaction at a time."""

import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.exc import DBAPIError

from spellproof.host.files import private_folder
from spellproof.protocol.faults import SetupError, ValidatorFault

FILE_NAME = "spellproof.db"
# How long a write waits for another process's transaction before it counts as failed.
LOCK_SECONDS = 10

_P = ParamSpec("_P")
_T = TypeVar("_T")


class StoreError(ValidatorFault):
    def __init__(self, error: DBAPIError) -> None:
        # Only the driver's words: SQLAlchemy's would quote the statement's values.
        super().__init__(f"the validator's store failed: {error.orig}", code="store_unavailable")


class Database:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @classmethod
    def open(cls, state: Path, *, create: bool = True) -> Self:
        path = state / FILE_NAME
        if not (create or path.exists()):
            raise SetupError(f"{state} holds no validator's database; name its folder with --state")
        private_folder(state)
        try:
            if not path.exists():
                path.touch(mode=0o600)  # SQLite gives its journal files the same mode
            database = cls(_sqlite(path))
            database.write(_migrate)
        except (OSError, StoreError) as error:
            raise SetupError(f"cannot open {path}: {error}") from None
        except CommandError as error:
            raise SetupError(f"{path} was written by a later version: {error}") from None
        return database

    def read(
        self, query: Callable[Concatenate[Connection, _P], _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        return self._run("BEGIN", query, *args, **kwargs)

    def write(
        self, change: Callable[Concatenate[Connection, _P], _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        """Writers take turns, so what a change reads stays true until it commits."""
        return self._run("BEGIN IMMEDIATE", change, *args, **kwargs)

    def close(self) -> None:
        self._engine.dispose()

    def _run(
        self,
        begin: str,
        function: Callable[Concatenate[Connection, _P], _T],
        /,
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _T:
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(begin)
                return function(connection, *args, **kwargs)
        except DBAPIError as error:
            raise StoreError(error) from None


def _sqlite(path: Path) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(path)), connect_args={"timeout": LOCK_SECONDS}
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.isolation_level = None  # `Database` begins transactions itself
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")
        connection.execute("PRAGMA secure_delete=ON")  # a deleted prompt is overwritten

    return engine


def _migrate(connection: Connection) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "spellproof.validator.store:migrations")
    command.upgrade(config, "head")

"""A backup is a state folder: the validator's files, and one snapshot of its store in SQLite.

It has that form whichever database it came from, so it can be restored to either.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import Connection, exists, func, insert, select

from spellproof.host.files import IDENTITY_FILE, private_folder, write_private
from spellproof.protocol.faults import SetupError
from spellproof.validator.store.database import FILE_NAME, Database, StoreError
from spellproof.validator.store.schema import metadata

_FILES = (IDENTITY_FILE, "operator.key", "*.toml", "calibration-*.json", "releases/*.json")
# Rows in memory at once. A row of content can take megabytes.
_BATCH = 100


def back_up(database: Database, state: Path, folder: Path) -> int:
    """Gateways may be running. The folder appears whole or not at all. Returns the row count."""
    if folder.exists():
        raise SetupError(f"{folder} exists already; a backup goes in a new folder")
    with _scratch(folder.parent, "back up") as scratch:
        draft = scratch / "backup"
        with contextlib.closing(Database.open(draft)) as copy:
            rows = _copy_store(database, copy)
        _copy_files(state, draft)
        draft.rename(folder)
    return rows


def restore(folder: Path, state: Path, url: str | None) -> int:
    """Overwrites nothing, and leaves the backup as it is. Returns the row count."""
    store = folder / FILE_NAME
    with _scratch(state, "restore") as scratch:
        if not (store.is_file() and store.stat().st_size):
            raise SetupError(f"{folder} is not a backup: it holds no {FILE_NAME}")
        if (journal := folder / f"{FILE_NAME}-wal").exists() and journal.stat().st_size:
            raise SetupError(f"{folder} is in use, or was copied while it was; use `backup`")
        for name in _files(folder):
            ours = state / name
            if ours.exists() and ours.read_bytes() != (folder / name).read_bytes():
                raise SetupError(f"{ours} differs from the backup's; move it away first")
        shutil.copyfile(store, scratch / FILE_NAME)  # opening an older one migrates it
        with (
            contextlib.closing(Database.open(scratch)) as copy,
            contextlib.closing(Database.open(state, url)) as database,
        ):
            if database.read(_has_rows):
                raise SetupError(f"{database.name} is not empty; restore into a new one")
            _copy_files(folder, state)  # first, so that a restore that fails can be run again
            return _copy_store(copy, database)


@contextlib.contextmanager
def _scratch(parent: Path, action: str) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(dir=private_folder(parent), prefix=".") as scratch:
            yield Path(scratch)
    except StoreError as error:
        raise SetupError(f"cannot {action}: {error.cause}") from None
    except OSError as error:
        raise SetupError(f"cannot {action}: {error}") from None


def _files(state: Path) -> list[Path]:
    return [file.relative_to(state) for pattern in _FILES for file in state.glob(pattern)]


def _copy_files(source: Path, target: Path) -> None:
    for name in _files(source):
        private_folder((target / name).parent)
        write_private(target / name, (source / name).read_bytes())


def _has_rows(db: Connection) -> bool:
    return any(db.scalar(select(exists(table.select()))) for table in metadata.sorted_tables)


def _copy_store(source: Database, target: Database) -> int:
    return source.read(lambda snapshot: target.write(_copy_rows, snapshot))


def _copy_rows(db: Connection, snapshot: Connection) -> int:
    count = 0
    for table in metadata.sorted_tables:
        rows = snapshot.execute(select(table).execution_options(yield_per=_BATCH))
        for batch in rows.partitions():
            db.execute(insert(table), [row._asdict() for row in batch])
            count += len(batch)
        if db.dialect.name == "postgresql" and (serial := table.autoincrement_column) is not None:
            sequence = func.pg_get_serial_sequence(table.name, serial.name)
            db.execute(select(func.setval(sequence, func.max(serial))))
    return count

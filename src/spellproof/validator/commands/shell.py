"""What the operator's commands share: the store that they open, and how they print."""

import csv
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from spellproof.host.flags import with_settings
from spellproof.host.logs import printable
from spellproof.validator.settings import ValidatorSettings

if TYPE_CHECKING:
    from spellproof.validator.store.database import Database

on_state = with_settings(ValidatorSettings, "state", "database")

_FORMULA_STARTS = ("=", "+", "-", "@")


def open_store(settings: ValidatorSettings, *, create: bool = False) -> "Database":
    from spellproof.validator.store.database import Database

    return Database.open(settings.state, settings.database, create=create)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.cells import cell_len, set_cell_size

    lines = [list(header), *([_cell(value) or "-" for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(set_cell_size, line, widths)).rstrip())


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(header)
    writer.writerows([each if type(each) is int else _inert(each) for each in row] for row in rows)


def _inert(value: object) -> str:
    cell = _cell(value)
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell


def _cell(value: object) -> str:
    return "" if value is None else printable(str(value))

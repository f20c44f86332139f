"""Back a validator up, and restore it."""

from pathlib import Path
from typing import Annotated

import typer

from spellproof.host.files import IDENTITY_FILE
from spellproof.validator.commands.shell import on_state, open_store
from spellproof.validator.settings import ValidatorSettings


@on_state
def backup(
    settings: ValidatorSettings, folder: Annotated[Path, typer.Argument(help="A new folder.")]
) -> None:
    """Copy the store and the state folder's files, even while the validator runs.

    The copy holds the validator's key and the prompts that are still retained.
    """
    from spellproof.validator.backup import back_up

    rows = back_up(open_store(settings), settings.state, folder)
    print(f"Wrote {rows} rows and the validator's files to {folder}.")
    if not (settings.hotkey or (folder / IDENTITY_FILE).exists()):
        typer.echo(f"warning: {settings.state} has no {IDENTITY_FILE} to back up", err=True)


@on_state
def restore(
    settings: ValidatorSettings, folder: Annotated[Path, typer.Argument(help="A backup.")]
) -> None:
    """Restore a backup into an empty store, SQLite or PostgreSQL, whichever it came from."""
    from spellproof.validator import backup

    rows = backup.restore(folder, settings.state, settings.database)
    print(f"Restored {rows} rows, and the validator's files to {settings.state}.")

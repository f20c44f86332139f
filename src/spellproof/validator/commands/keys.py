"""API keys, and their usage."""

import sys
import time
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation
from typing import TYPE_CHECKING, Annotated

import typer

from spellproof.host.logs import printable
from spellproof.host.program import command_line
from spellproof.protocol.faults import SetupError
from spellproof.validator.commands.shell import on_state, open_store, print_csv, print_table
from spellproof.validator.explain import timestamp
from spellproof.validator.policy.pay import MILLIONTHS, as_credits
from spellproof.validator.settings import ValidatorSettings

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from spellproof.validator.store.database import Database
    from spellproof.validator.store.keys import Key

app = command_line("Create, list and revoke API keys.")

_LARGEST_COUNT = 10**9
_LARGEST_BUDGET = 10**12  # credits, which in millionths still fit 64 bits
_WHEN = "as 2030-01-31 or 2030-01-31T12:00+01:00; UTC unless it says"


@app.command()
@on_state
def create(
    settings: ValidatorSettings,
    name: Annotated[str, typer.Argument(help="Who or what the key is for.")],
    per_minute: Annotated[
        int | None, typer.Option(min=1, max=_LARGEST_COUNT, help="Requests a minute.")
    ] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=_LARGEST_COUNT, help="Requests at once.")
    ] = None,
    budget: Annotated[str | None, typer.Option(help="Credits that it may spend in all.")] = None,
    expires: Annotated[str | None, typer.Option(help=f"When it stops working, {_WHEN}.")] = None,
) -> None:
    """Make a key and print it. Only its hash is stored, so it is shown this once."""
    from spellproof.validator.store.keys import Limits, add_key, new_secret

    now, expires_at = time.time(), _moment(expires) if expires else None
    if expires_at is not None and expires_at <= now:
        raise SetupError(f"{timestamp(expires_at)} has already passed")
    if not (name.strip() and name.isprintable()):
        raise SetupError("a key's name is printable text")
    limits = Limits(expires_at, per_minute, concurrency, _amount(budget) if budget else None)
    secret = new_secret()
    key = open_store(settings, create=True).write(add_key, name, secret, limits, now)
    print(f"Key {key} for {printable(name)}, shown only now:", file=sys.stderr)
    print(secret)


@app.command("list")
@on_state
def list_(settings: ValidatorSettings) -> None:
    """Show every key with its limits and what it has spent."""
    from spellproof.validator.store.keys import list_keys

    header = ["id", "name", "state", "per minute", "at once", "spent", "budget", "expires"]
    print_table(header, map(_row, open_store(settings).read(list_keys)))


@app.command()
@on_state
def revoke(
    settings: ValidatorSettings, key: Annotated[str, typer.Argument(help="Its id or name.")]
) -> None:
    """Refuse a key from now on. A running validator follows within a second."""
    from spellproof.validator.store.keys import revoke_key

    database = open_store(settings)
    found = _find(database, key)
    database.write(revoke_key, found.id, time.time())
    print(f"Key {found.id} for {printable(found.name)} is revoked.")


@on_state
def usage(
    settings: ValidatorSettings,
    key: Annotated[str | None, typer.Option(help="Only this key, by id or name.")] = None,
    since: Annotated[str | None, typer.Option(help=f"Only from this time, {_WHEN}.")] = None,
) -> None:
    """Print callers' usage as CSV, one row for each reply."""
    from spellproof.validator.store.work import read_usage

    database = open_store(settings)
    only, start = _find(database, key).id if key else None, _moment(since) if since else 0.0
    counts = ["prompt_tokens", "completion_tokens", "cost"]
    header = ["time", "reply", "key", "name", *counts, "ending"]

    def export(db: "Connection") -> None:
        found = read_usage(db, start, only)
        print_csv(
            header,
            ((timestamp(at), *rest, as_credits(cost), end) for at, *rest, cost, end in found),
        )

    database.read(export)


def _row(key: "Key") -> list[object]:
    expires_at, per_minute, concurrency, budget = key.limits
    expired = expires_at is not None and expires_at <= time.time()
    state = "revoked" if key.revoked_at else "expired" if expired else "active"
    money = [as_credits(key.spent), None if budget is None else as_credits(budget)]
    return [
        key.id,
        key.name,
        state,
        per_minute,
        concurrency,
        *money,
        expires_at and timestamp(expires_at),
    ]


def _find(database: "Database", wanted: str) -> "Key":
    from spellproof.validator.store.keys import list_keys

    keys = database.read(list_keys)
    found = [k for k in keys if str(k.id) == wanted] or [k for k in keys if k.name == wanted]
    if len(found) > 1:
        raise SetupError(f"keys {', '.join(str(k.id) for k in found)} have that name; give an id")
    if not found:
        raise SetupError("no key has that id or name; `keys list` shows them")
    return found[0]


def _moment(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).timestamp()
    except (ValueError, OverflowError):
        raise SetupError(f"cannot read {text} as a time; write it {_WHEN}") from None


def _amount(text: str) -> int:
    try:
        if 0 <= (credits := Decimal(text)) <= _LARGEST_BUDGET:
            return int(credits * MILLIONTHS)
    except InvalidOperation:
        pass
    raise SetupError(f"a budget is a number of credits such as 12.5, and {text} is not")

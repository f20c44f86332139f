"""Miners: their standing, their pay, and the operator's power to lift a quarantine."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from spellproof.host.logs import printable
from spellproof.host.program import command_line
from spellproof.protocol.faults import SetupError
from spellproof.validator.commands.shell import on_state, open_store, print_csv, print_table
from spellproof.validator.explain import describe, explain, timestamp
from spellproof.validator.policy.pay import as_credits
from spellproof.validator.policy.scrutiny import audit_rate
from spellproof.validator.policy.standing import Lifted, Standing, Status
from spellproof.validator.settings import ValidatorSettings

if TYPE_CHECKING:
    from spellproof.protocol.release import Release
    from spellproof.validator.store.database import Database
    from spellproof.validator.store.members import Sighting

app = command_line("List miners, explain a standing, lift a quarantine.")

MinerArgument = Annotated[str, typer.Argument(help="Its name, or the start of its address.")]

# A gateway notes every miner of its registry every two seconds.
_STALE_SECONDS = 10


@app.command("list")
@on_state
def list_(settings: ValidatorSettings) -> None:
    """Show each miner's standing, link and speed."""
    from spellproof.validator.store.log import read_standings
    from spellproof.validator.store.members import read_sightings, served_release
    from spellproof.validator.store.queue import backlog

    database, now = open_store(settings), time.time()
    release = database.read(served_release).id
    standings, rows = database.read(read_standings, release), []
    for miner in database.read(read_sightings):
        standing = standings.get(miner.address, Standing())
        link = miner.link
        if now - miner.seen_at > _STALE_SECONDS:
            link = f"last seen {timestamp(miner.seen_at)}"
        scores = [
            standing.strikes,
            f"{standing.miss_score:.1f}",
            miner.speed and round(miner.speed),
        ]
        rows.append([miner.name, miner.address[:8], standing.status(now), *scores, link])
    print_table(["name", "address", "standing", "strikes", "miss score", "tokens/s", "link"], rows)
    waiting = database.read(backlog, release)
    print(f"\nWaiting for audit: {waiting.jobs}")
    if waiting.void_note:
        print(f"Audits are void: {printable(waiting.void_note)}")


@app.command("explain")
@on_state
def explain_(
    settings: ValidatorSettings,
    miner: MinerArgument,
    events: Annotated[int, typer.Option(min=0, max=10**6, help="How many events to show.")] = 20,
) -> None:
    """Say why a miner stands as it does, with the latest events of its log."""
    from spellproof.validator.store.log import latest_entries, read_standings

    database, now = open_store(settings), time.time()
    found, release = find_miner(database, miner)
    standing = database.read(read_standings, release.id).get(found.address, Standing())
    rate = audit_rate(standing, proven_rate=settings.audit_rate, backlog=0)
    print(f"{found.name} ({found.address}): {standing.status(now)}\n{explain(standing, now)}")
    print(f"Evidence towards a strike: {standing.suspicion.progress:.0%}. Audit rate: {rate:.0%}.")
    if standing.flags:
        print(f"Flagged {standing.flags} times; watched until {standing.watch} more jobs pass.")
    entries = database.read(latest_entries, found.address, release.id, limit=events)
    if entries:
        print()
        rows = [[timestamp(e.event.at), e.became, describe(e.event)] for e in reversed(entries)]
        print_table(["time", "became", "event"], rows)


@app.command()
@on_state
def lift(
    settings: ValidatorSettings,
    miner: MinerArgument,
    pardon: Annotated[
        bool, typer.Option("--pardon", help="Also take back the strike, and restore unsettled pay.")
    ] = False,
) -> None:
    """End a quarantine now. The miner starts probation."""
    from spellproof.validator.store.log import append, read_standings

    database, now = open_store(settings), time.time()
    found, release = find_miner(database, miner)
    standing = database.read(read_standings, release.id).get(found.address, Standing())
    if standing.status(now) is not Status.QUARANTINED:
        raise SetupError(f"{found.name} is not quarantined")
    database.write(append, found.address, release.id, Lifted(at=now, pardon=pardon))
    print(f"{found.name} is on probation.")


@on_state
def ledger(
    settings: ValidatorSettings,
    epoch: Annotated[int | None, typer.Option(min=1, max=10**9, help="Only this epoch.")] = None,
    unsettled: Annotated[
        bool, typer.Option("--unsettled", help="Show what is not yet settled, as it now stands.")
    ] = False,
) -> None:
    """Print each miner's pay and weight in each settled epoch, as CSV."""
    from spellproof.validator.store.epochs import settled_lines, unsettled_lines
    from spellproof.validator.store.members import read_sightings

    database = open_store(settings)
    names = {miner.address: miner.name for miner in database.read(read_sightings)}
    lines = database.read(unsettled_lines) if unsettled else database.read(settled_lines, epoch)
    rows = []
    for line in (line for line in lines if epoch in (None, line.epoch)):
        jobs, misses, *amounts = *line.tally, line.paid
        who = [line.epoch, names.get(line.miner), line.miner, line.release]
        rows.append([*who, jobs, misses, *map(as_credits, amounts), f"{line.weight:.9f}"])
    header = ["epoch", "name", "miner", "release", "jobs", "misses"]
    print_csv([*header, "earned", "withheld", "forfeited", "paid", "weight"], rows)


def find_miner(database: "Database", wanted: str) -> tuple["Sighting", "Release"]:
    from spellproof.validator.store.members import read_sightings, served_release

    miners = database.read(read_sightings)
    found = [each for each in miners if each.name == wanted]
    found = found or [each for each in miners if wanted and each.address.startswith(wanted.lower())]
    if len(found) > 1:
        addresses = ", ".join(each.address[:12] for each in found)
        raise SetupError(f"{wanted} could be any of {addresses}; give more of the address")
    if not found:
        raise SetupError(f"no miner is called {wanted}; `miners list` shows them")
    return found[0], database.read(served_release)

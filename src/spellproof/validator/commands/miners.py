"""Miners: their standing, their pay, and the operator's power to lift a quarantine."""

import time
from collections.abc import Iterable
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
    from spellproof.validator.store.database import Database
    from spellproof.validator.store.log import Seat

app = command_line("List miners, explain a standing, lift a quarantine.")

MinerArgument = Annotated[str, typer.Argument(help="Its name, or the start of its address.")]
ReleaseOption = Annotated[
    str | None,
    typer.Option("--release", help="The start of a release's id. [default: the one it last ran]"),
]

# A gateway notes every miner of its registry every two seconds.
_STALE_SECONDS = 10


@app.command("list")
@on_state
def list_(settings: ValidatorSettings) -> None:
    """Show each miner's standing, link and speed."""
    from spellproof.validator.store.log import Seat, read_standings
    from spellproof.validator.store.members import read_releases, read_sightings
    from spellproof.validator.store.queue import backlog

    database, now = open_store(settings), time.time()
    standings, rows = database.read(read_standings), []
    for miner in database.read(read_sightings):
        release, link = miner.release or "", miner.link
        standing = standings.get(Seat(miner.address, release), Standing())
        if now - miner.seen_at > _STALE_SECONDS:
            link = f"last seen {timestamp(miner.seen_at)}"
        who = [miner.name, miner.address[:8], release[:8], standing.status(now), standing.strikes]
        rows.append([*who, f"{standing.miss_score:.1f}", miner.speed and round(miner.speed), link])
    header = ["name", "address", "release", "standing", "strikes", "miss score", "tokens/s", "link"]
    print_table(header, rows)
    for release in database.read(read_releases):
        waiting = database.read(backlog, release)
        if waiting.jobs:
            print(f"Release {release[:8]} has {waiting.jobs} transcripts waiting for audit.")
        if waiting.void_note:
            print(f"Its audits are void: {printable(waiting.void_note)}")


@app.command("explain")
@on_state
def explain_(
    settings: ValidatorSettings,
    miner: MinerArgument,
    on: ReleaseOption = None,
    events: Annotated[int, typer.Option(min=0, max=10**6, help="How many events to show.")] = 20,
) -> None:
    """Say why a miner stands as it does, with the latest events of its log."""
    from spellproof.validator.store.log import latest_entries, read_standings

    database, now = open_store(settings), time.time()
    name, seat = find_miner(database, miner, on)
    standing = database.read(read_standings).get(seat, Standing())
    rate = audit_rate(standing, proven_rate=settings.audit_rate, backlog=0)
    print(f"{name} ({seat.miner}): {standing.status(now)}\n{explain(standing, now)}")
    print(f"Evidence towards a strike: {standing.suspicion.progress:.0%}. Audit rate: {rate:.0%}.")
    if standing.flags:
        print(f"Flagged {standing.flags} times; watched until {standing.watch} more jobs pass.")
    entries = database.read(latest_entries, *seat, limit=events)
    if entries:
        print()
        rows = [[timestamp(e.event.at), e.became, describe(e.event)] for e in reversed(entries)]
        print_table(["time", "became", "event"], rows)


@app.command()
@on_state
def lift(
    settings: ValidatorSettings,
    miner: MinerArgument,
    on: ReleaseOption = None,
    pardon: Annotated[
        bool, typer.Option("--pardon", help="Also take back the strike, and restore unsettled pay.")
    ] = False,
) -> None:
    """End a quarantine now. The miner starts probation."""
    from spellproof.validator.store.log import read_standings
    from spellproof.validator.store.verdicts import lift as lift_quarantine

    database, now = open_store(settings), time.time()
    name, seat = find_miner(database, miner, on)
    standing = database.read(read_standings).get(seat, Standing())
    if standing.status(now) is not Status.QUARANTINED:
        raise SetupError(f"{name} is not quarantined")
    database.write(lift_quarantine, *seat, Lifted(at=now, pardon=pardon))
    print(f"{name} is on probation.")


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


def find_miner(database: "Database", wanted: str, release: str | None) -> tuple[str, "Seat"]:
    """The miner's name and seat."""
    from spellproof.validator.store.log import Seat
    from spellproof.validator.store.members import read_releases, read_sightings

    miners = {each.address: each for each in database.read(read_sightings)}
    named = [address for address, each in miners.items() if each.name == wanted]
    miner = miners[_only("miner", wanted, named or _starting(wanted, miners))]
    if not (release := release or miner.release):
        raise SetupError(f"{miner.name} has never linked, so it has no standing: {miner.link}")
    releases = _starting(release, database.read(read_releases))
    return miner.name, Seat(miner.address, _only("release", release, releases))


def _starting(start: str, ids: Iterable[str]) -> list[str]:
    return [each for each in ids if start and each.startswith(start.lower())]


def _only(kind: str, wanted: str, found: list[str]) -> str:
    if len(found) > 1:
        raise SetupError(f"{wanted} could be any of {', '.join(each[:12] for each in found)}")
    if not found:
        raise SetupError(f"no {kind} is called {wanted}; `miners list` shows them")
    return found[0]

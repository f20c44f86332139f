"""The releases and miners that this validator has known, for the operator's commands."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select

from spellproof.host.logs import printable
from spellproof.protocol.release import Release
from spellproof.validator.store.schema import miners, releases


class Sighting(NamedTuple):
    address: str
    name: str
    link: str
    speed: float | None
    seen_at: float
    release: str | None


def add_release(db: Connection, release: Release, name: str) -> None:
    db.execute(delete(releases).where(releases.c.id == release.id))
    db.execute(
        insert(releases).values(id=release.id, document=release.model_dump_json(), name=name)
    )


def read_releases(db: Connection) -> dict[str, Release]:
    return {
        row.id: Release.model_validate_json(row.document) for row in db.execute(select(releases))
    }


def note_sightings(db: Connection, sightings: Sequence[Sighting]) -> None:
    """A miner that is down stays with the release that it last ran."""
    if sightings:
        theirs = miners.c.address.in_([each.address for each in sightings])
        gone = db.execute(delete(miners).where(theirs).returning(miners))
        last = {row.address: row.release for row in gone}
        rows = [
            # A note can quote a miner, and PostgreSQL takes no NUL.
            each._replace(link=printable(each.link), release=each.release or last.get(each.address))
            for each in sightings
        ]
        db.execute(insert(miners), [row._asdict() for row in rows])


def read_sightings(db: Connection) -> list[Sighting]:
    return [Sighting(*row) for row in db.execute(select(miners).order_by(miners.c.name))]

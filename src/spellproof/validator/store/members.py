"""The releases and miners that this validator has known, for the operator's commands."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select

from spellproof.protocol.faults import SetupError
from spellproof.protocol.release import Release
from spellproof.validator.store.schema import miners, releases


class Sighting(NamedTuple):
    address: str
    name: str
    link: str
    speed: float | None
    seen_at: float


def add_release(db: Connection, release: Release, now: float) -> None:
    db.execute(delete(releases).where(releases.c.id == release.id))
    document = release.model_dump_json()
    db.execute(insert(releases).values(id=release.id, document=document, served_at=now))


def served_release(db: Connection) -> Release:
    document = db.scalar(select(releases.c.document).order_by(releases.c.served_at.desc()))
    if document is None:
        raise SetupError("this validator has not run yet, so it knows no miners")
    return Release.model_validate_json(document)


def read_releases(db: Connection) -> dict[str, Release]:
    return {
        row.id: Release.model_validate_json(row.document) for row in db.execute(select(releases))
    }


def note_sightings(db: Connection, sightings: Sequence[Sighting]) -> None:
    if sightings:
        addresses = [each.address for each in sightings]
        db.execute(delete(miners).where(miners.c.address.in_(addresses)))
        db.execute(insert(miners), [each._asdict() for each in sightings])


def read_sightings(db: Connection) -> list[Sighting]:
    return [Sighting(*row) for row in db.execute(select(miners).order_by(miners.c.name))]

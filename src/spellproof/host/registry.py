"""Who belongs to the network: the miners that a validator dials, the validators a miner serves."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Literal, Protocol, Self

from pydantic import (
    AnyUrl,
    BaseModel,
    ConfigDict,
    StringConstraints,
    UrlConstraints,
    ValidationError,
    model_validator,
)

from spellproof.host.complaint import Complaint
from spellproof.host.files import write_private
from spellproof.host.settings import describe, read_toml
from spellproof.protocol.faults import SetupError
from spellproof.protocol.identity import Address

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0

Name = Annotated[str, StringConstraints(pattern=r"^\w[\w .-]{0,63}$")]


class Member(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Name
    address: Address


class MinerEntry(Member):
    url: Annotated[AnyUrl, UrlConstraints(allowed_schemes=["wss"], host_required=True)]


class Members(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    validators: tuple[Member, ...] = ()
    miners: tuple[MinerEntry, ...] = ()

    @model_validator(mode="after")
    def _each_stands_once(self) -> Self:
        for group in (self.validators, self.miners):
            seen: set[str] = set()
            for label in (label for member in group for label in (member.name, member.address)):
                if label in seen:
                    raise ValueError(f"{label} is listed twice")
                seen.add(label)
        return self


class Registry(Protocol):
    def read(self) -> Members:
        """The members now, with no wait for a network. Raises `SetupError` if they are unknown."""


class FileRegistry:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> Members:
        try:
            return Members.model_validate(read_toml(self.path))
        except ValidationError as error:
            raise SetupError(f"bad registry {self.path}: {describe(error)}") from None

    def write(self, members: Members) -> None:
        tables = [entry("validators", member) for member in members.validators]
        tables += [entry("miners", member) for member in members.miners]
        write_private(self.path, "\n".join([f"format = {members.format}\n", *tables]).encode())


def entry(table: str, member: Member) -> str:
    """A member as it stands in a registry file."""
    fields = member.model_dump(mode="json").items()
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in fields]
    return f"[[{table}]]\n{''.join(lines)}"


async def changes(registry: Registry, members: Members) -> AsyncIterator[Members]:
    """Each new state of the registry after `members`.

    A registry that cannot be read changes nothing. A new state must be read twice running, so
    that a file caught while an editor writes it drops nobody.
    """
    seen, complaint = members, Complaint(log, "keeping the last good registry")
    while True:
        await asyncio.sleep(POLL_SECONDS)
        try:
            before, seen = seen, await asyncio.to_thread(registry.read)
        except SetupError as error:
            complaint.make(error)
            continue
        complaint.drop()
        if seen == before != members:
            members = seen
            yield members

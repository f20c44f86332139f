"""The evidence of a strike, in one file that anyone can check.

The miner's receipts prove who wrote each transcript, and the validator's signature covers every
byte of the file. Whoever made it chose the transcripts, so it strikes on no other validator.
"""

from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from pydantic import ValidationError
from sqlalchemy import Connection

from spellproof.audit.verdict import Outcome, Verdict
from spellproof.protocol.faults import SetupError
from spellproof.protocol.identity import BITTENSOR_EXTRA, Identity, can_verify, statement, verify
from spellproof.protocol.release import Release
from spellproof.protocol.transcript import Transcript
from spellproof.validator.policy.standing import Judged
from spellproof.validator.store.log import last_strike, latest_entries
from spellproof.validator.store.members import read_releases
from spellproof.validator.store.work import work_numbered

# Far more than a strike takes; they are the latest.
MOST_EXHIBITS = 100


class Forgery(Exception):
    """The bundle is not what its signers signed."""


class Exhibit(Struct, frozen=True, kw_only=True):
    probe: bool
    verdict: Verdict
    transcript: Transcript


class Bundle(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    validator: str
    miner: str
    release: dict[str, object]
    struck_at: float
    exhibits: list[Exhibit]
    unsigned: int  # flagged transcripts left out, as nothing would prove who wrote them
    signature: str = ""

    def pinned(self) -> Release:
        try:
            return Release.model_validate(self.release)
        except ValidationError:
            raise Forgery("it names no valid release") from None

    def signed_part(self) -> bytes:
        return statement("spellproof bundle 1", msgspec.json.encode(replace(self, signature="")))


def export(db: Connection, identity: Identity, miner: str, release_id: str) -> bytes:
    """The bundle of the miner's latest strike."""
    release = read_releases(db)[release_id]
    strike = last_strike(db, miner, release.id)
    if strike is None:
        raise SetupError(f"miner {miner} has no strike")
    flags = latest_entries(
        db, miner, release.id, Outcome.SUSPECT, limit=MOST_EXHIBITS, through=strike.number
    )
    exhibits, unsigned = [], 0
    for entry in reversed(flags):
        work = work_numbered(db, entry.work) if entry.work else None
        if work and work.content and work.receipt and isinstance(entry.event, Judged):
            transcript = work.content.transcript(release, work.receipt)
            event = entry.event
            exhibits.append(
                Exhibit(probe=event.probe, verdict=event.verdict, transcript=transcript)
            )
        elif work and not work.receipt:
            unsigned += 1
    bundle = Bundle(
        validator=identity.address,
        miner=miner,
        release=release.model_dump(mode="json"),
        struck_at=strike.event.at,
        exhibits=exhibits,
        unsigned=unsigned,
    )
    return msgspec.json.encode(replace(bundle, signature=identity.sign(bundle.signed_part()).hex()))


def authenticate(content: bytes) -> Bundle:
    """The bundle, if every signature holds."""
    try:
        bundle = msgspec.json.decode(content, type=Bundle)
        signature = bytes.fromhex(bundle.signature)
    except (ValueError, RecursionError) as error:
        raise Forgery(f"it does not parse: {error}") from None
    receipts = [each.transcript.receipt for each in bundle.exhibits]
    if not all(can_verify(each.signature) for each in (bundle, *receipts) if each):
        raise SetupError(f"an sr25519 hotkey signed this bundle; checking needs {BITTENSOR_EXTRA}")
    as_signed = msgspec.json.encode(replace(bundle, signature=signature.hex()))
    if as_signed != content.strip() or not verify(
        bundle.validator, bundle.signed_part(), signature
    ):
        raise Forgery("it was changed or reformatted after its validator signed it")
    release, parties = bundle.pinned(), (bundle.miner, bundle.validator)
    for number, exhibit in enumerate(bundle.exhibits, 1):
        receipt = exhibit.transcript.receipt
        named = receipt and (receipt.miner, receipt.validator)
        if named != parties or not exhibit.transcript.is_signed(release):
            raise Forgery(f"the miner did not sign transcript {number}")
    return bundle

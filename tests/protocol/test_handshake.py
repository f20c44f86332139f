import pytest
from msgspec.structs import replace

from spellproof.protocol.faults import ProtocolError
from spellproof.protocol.handshake import MinerHandshake, ValidatorHandshake
from spellproof.protocol.identity import Identity
from spellproof.protocol.messages import Proof, Refusal

VALIDATOR, MINER, STRANGER = (Identity.generate() for _ in range(3))
OLD, NEW = "0" * 64, "1" * 64


def validator(identity=VALIDATOR, **changes):
    terms = {
        "miner": MINER.address,
        "releases": [OLD, NEW],
        "certificate": b"c",
        "nonce": b"v" * 32,
    }
    return ValidatorHandshake(identity, **terms | changes)


def miner(identity=MINER, **changes):
    terms = {"validators": [VALIDATOR.address], "release": NEW, "certificate": b"c"}
    return MinerHandshake(identity, **terms | {"nonce": b"m" * 32} | changes)


def shake(dialler, listener):
    return listener.accept(dialler.prove(listener.welcome(dialler.hello)))


def test_each_side_proves_itself_and_the_miner_names_its_release():
    dialler = validator()
    assert shake(dialler, miner()) == VALIDATOR.address
    assert dialler.release == NEW


@pytest.mark.parametrize(
    ("dialler", "listener", "cause"),
    [
        (validator(STRANGER), miner(), "not in the miner's registry"),
        (validator(), miner(STRANGER), "answered in place of"),
        (validator(releases=[OLD]), miner(), f"the miner runs release {NEW}"),
        (validator(certificate=b"a relay's"), miner(), "does not cover this connection"),
    ],
)
def test_refusal_names_the_cause(dialler, listener, cause):
    with pytest.raises(ProtocolError, match=cause):
        shake(dialler, listener)


def test_recorded_messages_do_not_work_on_another_connection():
    welcome = miner().welcome(validator().hello)
    proof = validator().prove(welcome)
    with pytest.raises(ProtocolError, match="miner's signature"):
        validator(nonce=b"w" * 32).prove(welcome)
    listener = miner(nonce=b"n" * 32)
    listener.welcome(validator().hello)
    with pytest.raises(ProtocolError, match="validator's signature"):
        listener.accept(proof)


def test_signature_cannot_be_reflected_or_moved_to_another_release():
    listener = miner(validators=[MINER.address])
    welcome = listener.welcome(validator(MINER).hello)
    with pytest.raises(ProtocolError, match="validator's signature"):
        listener.accept(Proof(welcome.signature))
    with pytest.raises(ProtocolError, match="miner's signature"):
        validator().prove(replace(miner().welcome(validator().hello), release=OLD))


def test_other_versions_and_messages_out_of_turn_are_named():
    with pytest.raises(ProtocolError, match="speaks protocol 2"):
        miner().welcome(replace(validator().hello, version=2))
    with pytest.raises(ProtocolError, match="expected Hello and got Proof"):
        miner().welcome(Proof(b""))
    with pytest.raises(ProtocolError, match="refused the link: busy"):
        validator().prove(Refusal("busy"))

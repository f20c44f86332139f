import random

import msgspec
import pytest

from spellproof.protocol import messages as m
from spellproof.protocol.faults import MissReason, ProtocolError
from spellproof.protocol.job import Job
from spellproof.protocol.sampling import Sampling, normalise

JOB = Job(id="a", prompt_ids=[1, 2], sampling=Sampling(max_tokens=3, logit_bias={7: -1.5}, seed=0))
FROM_VALIDATOR = [
    m.Hello(1, "a" * 64, ["b" * 64], bytes(32)),
    m.Generate(0, JOB),
    m.Cancel(3),
    m.Report("ready", "fine", [m.Miss(1.0, MissReason.TIMEOUT, "late")], 1, 2),
]
FROM_MINER = [
    m.Welcome("a" * 64, "b" * 64, bytes(32), bytes(64)),
    m.Grant(4, 8192),
    m.Step([0, 1], [5, 6], [b"\xe6\xb8", b""], bytes(328)),
    m.End(0, m.Cause.FAILED, bytes(64), "why"),
    m.Refusal("no"),
]
SIDES = [(m.decode_from_validator, FROM_VALIDATOR), (m.decode_from_miner, FROM_MINER)]


@pytest.mark.parametrize(("decode", "samples"), SIDES)
def test_messages_round_trip(decode, samples):
    assert [decode(m.encode(message)) for message in samples] == samples


@pytest.mark.parametrize(("decode", "samples"), SIDES)
def test_mutated_frames_decode_or_raise_a_protocol_error(decode, samples):
    pick, refused = random.Random(1), 0
    for _ in range(20_000):
        frame = bytearray(m.encode(pick.choice(samples)))
        for _ in range(pick.randint(1, 4)):
            at = pick.randrange(min(len(frame), 120) + 1)
            frame[at : at + pick.choice([0, 1, 1, 5])] = pick.randbytes(pick.choice([0, 1, 1, 5]))
        try:
            assert isinstance(decode(bytes(frame)), m.Message)
        except ProtocolError:
            refused += 1
    assert refused > 10_000


@pytest.mark.parametrize(
    "frame",
    [
        b"\x82\xa4type\xa4Step\xa1x" + b"\x91" * 200_000 + b"\x00",  # nested without end
        b"\x82\xa4type\xa4Step\xa3ids\xdd\xff\xff\xff\xff",  # claims four billion entries
        m.encode(m.Cancel(1)),  # a validator's message
        msgspec.msgpack.encode({"type": "Grant", "slots": 10**6, "context_length": 9}),
    ],
    ids=["nested", "huge", "wrong side", "out of range"],
)
def test_hostile_frames_are_garbled(frame):
    with pytest.raises(ProtocolError, match="garbled frame"):
        m.decode_from_miner(frame)


def normal(choice=0, **settings):
    sampling = Sampling(max_tokens=1, **settings)
    return normalise(sampling, choice=choice, vocab_size=100, fresh_seed=lambda: 555)


@pytest.mark.parametrize(
    ("seed", "choice", "expected"),
    [(0, 0, 0), (5, 2, 7), (-1, 3, 555), (-2, 1, 555), (2**63 - 1, 1, -(2**63))],
)
def test_each_choice_gets_a_seed_that_no_engine_reads_as_none(seed, choice, expected):
    assert normal(choice, seed=seed).seed == expected


def test_settings_that_engines_would_read_differently_are_normalised():
    assert normal(temperature=1e-9).temperature == 0.01
    assert [normal(top_k=k).top_k for k in (-1, 5, 100)] == [0, 5, 0]
    assert normal(temperature=0, top_p=0.1, top_k=3, min_p=0.5) == normal(temperature=0)

import msgspec
import pytest
from msgspec.structs import replace

from spellproof.protocol import evidence
from spellproof.protocol.identity import Identity
from spellproof.protocol.job import Job
from spellproof.protocol.receipt import Receipt, work_statement
from spellproof.protocol.release import Release
from spellproof.protocol.sampling import Sampling
from spellproof.protocol.transcript import Transcript

MINER = Identity.generate()
RELEASE = Release(
    repository="some/model",
    revision="r",
    weights={"model.safetensors": "w"},
    config="c",
    tokenizer="t",
    dtype="bfloat16",
    vocab_size=50,
    context_length=99,
    end_of_turn_ids=(2,),
)
JOB = Job(
    id="j", prompt_ids=[1, 9], resumed_ids=[4], sampling=Sampling(max_tokens=9, temperature=0)
)
IDS = [7, 2]
PACKED = evidence.pack([-0.1, -0.3], [range(20)] * 2, [[-0.7] * 20] * 2)
RECEIPT = Receipt(
    job="j",
    miner=MINER.address,
    validator="v",
    release=RELEASE.id,
    signature=MINER.sign(work_statement("v", RELEASE.id, JOB, IDS, PACKED)).hex(),
)
TRANSCRIPT = Transcript.of(JOB, IDS, PACKED, RELEASE, RECEIPT)

OTHER_SETTINGS = {
    "max_tokens": 8,
    "temperature": 0.5,
    "seed": 1,
    "top_k": 1,
    "top_p": 0.5,
    "min_p": 0.5,
    "presence_penalty": 1.0,
    "frequency_penalty": 1.0,
    "repetition_penalty": 2.0,
    "logit_bias": {1: 1.0},
    "stop_token_ids": (3,),
    "grammar": 'start: "a"',
}


def test_receipt_survives_a_transcript_file():
    line = msgspec.json.encode(TRANSCRIPT)
    assert msgspec.json.decode(line, type=Transcript).is_signed(RELEASE)


@pytest.mark.parametrize("name", Sampling.__struct_fields__)
def test_receipt_covers_every_setting(name):
    sampling = replace(JOB.sampling, **{name: OTHER_SETTINGS[name]})
    assert not replace(TRANSCRIPT, sampling=sampling).is_signed(RELEASE)


@pytest.mark.parametrize(
    "change",
    [
        {"prompt_ids": [1, 9, 4], "resumed_ids": []},
        {"token_ids": [8, 2]},
        {"token_logprobs": [-0.1, -0.3]},  # as float64, which is not what was signed
        {"top_ids": [[0] * 20] * 2},
        {"top_logprobs": [[-0.7]] * 3},
        {"finish_reason": "length"},
        {"receipt": replace(RECEIPT, validator="w")},
        {"receipt": replace(RECEIPT, job="k")},
        {"receipt": replace(RECEIPT, signature="not hex")},
        {"receipt": None},
    ],
)
def test_receipt_covers_everything_else(change):
    assert not replace(TRANSCRIPT, **change).is_signed(RELEASE)


def test_release_id_follows_the_content_and_not_where_it_is_kept():
    def changed(**fields):
        return Release.model_validate(RELEASE.model_dump() | fields).id

    assert changed(repository="/a/folder", revision=None) == RELEASE.id
    others = changed(dtype="float16"), changed(weights={}), changed(end_of_turn_ids=(2, 3))
    assert len({RELEASE.id, *others}) == 4
    assert RELEASE.model_copy(update={"dtype": "float16"}).id == others[0]

import random

import msgspec
import pytest

from spellproof.protocol.sampling import Sampling, normalise
from spellproof.validator.conversations import conversation
from spellproof.validator.probes import SHORT_REPLY, ProbeMaker
from spellproof.validator.text.prompt import Prompter


@pytest.fixture(scope="module")
def prompter(checkpoint, release):
    return Prompter.load(checkpoint, release)


def probes(prompter, release, count, **options):
    maker = ProbeMaker(prompter, release, random.Random(0))
    options = {"short": False, "context_length": 8192, "seeded": True} | options
    return [maker.make(**options) for _ in range(count)]


def test_probes_never_repeat(prompter, release):
    made = probes(prompter, release, 2000, short=True)
    assert len({tuple(ids) for ids, _ in made}) == 2000
    assert all(len(ids) < 128 and sampling.max_tokens in SHORT_REPLY for ids, sampling in made)


def test_probes_use_every_setting_and_now_and_then_a_long_prompt(prompter, release):
    made = probes(prompter, release, 600)
    used = {name for _, sampling in made for name in msgspec.to_builtins(sampling)}
    assert used == set(Sampling.__struct_fields__) - {"grammar"}  # which takes a served model
    assert any(sampling.seed < 2**32 for _, sampling in made)
    lengths = sorted(len(ids) for ids, _ in made)
    assert lengths[300] < 100 < 2000 < lengths[-1]
    for _, sampling in made:
        again = normalise(sampling, choice=0, vocab_size=release.vocab_size, fresh_seed=pytest.fail)
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(again), type=Sampling) == sampling


@pytest.mark.parametrize("context_length", [2, 24, 300])
def test_probes_fit_the_context_and_a_greedy_only_miner(prompter, release, context_length):
    for ids, sampling in probes(prompter, release, 99, context_length=context_length, seeded=False):
        assert 0 < len(ids) <= context_length - sampling.max_tokens
        assert sampling.greedy


def test_a_model_with_no_template_gets_plain_text(checkpoint, release):
    plain = Prompter(checkpoint.json("tokenizer.json"), None, release.context_length)
    controls = checkpoint.vocabulary(release).control_ids
    assert all(ids and controls.isdisjoint(ids) for ids, _ in probes(plain, release, 20))


def test_conversations_have_system_prompts_several_turns_and_other_scripts():
    rng = random.Random(0)
    made = [conversation(rng) for _ in range(200)]
    assert {messages[0]["role"] for messages in made} == {"system", "user"}
    assert {messages[-1]["role"] for messages in made} == {"user"}
    assert max(map(len, made)) >= 5
    assert sum(not messages[-1]["content"].isascii() for messages in made) > 20

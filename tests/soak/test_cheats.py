"""Each cheat does what it says and hides what it can. Whether it is caught is the audit's test."""

import copy
import random
from dataclasses import replace

import pytest
import torch

from spellproof.protocol.faults import SetupError
from spellproof.protocol.vocabulary import Vocabulary
from spellproof.soak.cheats import CHEATS, Rig, find, steering, weights, wrappers
from tests.miner.tiny import (
    TINY_RELEASE,
    assert_honest,
    collect,
    collect_all,
    evidence_errors,
    prompt,
    stock_draws,
    tiny_model,
)
from tests.miner.validator import VOCABULARY, job

ASKED = job(prompt(20), max_tokens=48, temperature=0.8)
WORD, END = 200, 9


class Trial:
    def __init__(self, kind) -> None:
        self.model = tiny_model(kind)
        self.reports = []
        self.rig = Rig(
            release=TINY_RELEASE,
            vocabulary=VOCABULARY,
            load=lambda: copy.deepcopy(self.model),
            load_substitute=lambda: tiny_model(kind, num_hidden_layers=1),
            rng=random.Random(0),
            on_false_token=lambda job, index: self.reports.append((job.sampling.seed, index)),
        )

    async def run(self, name, *jobs, **changes):
        engine = CHEATS[name].build(replace(self.rig, **changes))
        replies = await collect_all(engine, jobs)
        await engine.close()
        return replies

    def false_evidence(self, asked, tokens) -> list[bool]:
        return (evidence_errors(self.model, asked, tokens) > 1e-4).tolist()

    def false_draws(self, asked, tokens) -> list[int]:
        true = stock_draws(self.model, asked, tokens)
        return [index for index, token in enumerate(tokens) if token.id != true[index]]


@pytest.fixture
def trial():
    return Trial("llama")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "name",
    [
        "other-model",
        "int4",
        "int8",
        "int8-float32",
        "fp8",
        "fp8-kv",
        "skipped-layer",
        "half-context",
    ],
)
async def test_a_cheaper_model_changes_the_evidence_throughout(name, kind):
    trial = Trial(kind)
    (tokens,) = await trial.run(name, ASKED)
    assert trial.false_evidence(ASKED, tokens) == [True] * ASKED.room


@pytest.mark.parametrize("name", ["wrong-seed", "wrong-temperature", "int4-true-evidence"])
async def test_other_text_comes_with_true_evidence(trial, name):
    (tokens,) = await trial.run(name, ASKED)
    assert len(tokens) == ASKED.room
    assert not any(trial.false_evidence(ASKED, tokens))
    assert trial.false_draws(ASKED, tokens)


async def test_laundered_text_is_the_cheap_models(trial):
    asked = job(prompt(9), prompt(3), max_tokens=40)
    (laundered,), (cheap,) = [await trial.run(n, asked) for n in ("int4-true-evidence", "int4")]
    assert [token.id for token in laundered] == [token.id for token in cheap]


@pytest.mark.parametrize(("rounding", "levels"), [(weights.int4, 16), (weights.int8, 255)])
def test_integer_weights_keep_their_levels_and_no_more_error_than_half_of_one(rounding, levels):
    true = torch.randn(5, 70, generator=torch.Generator().manual_seed(0))
    true[0] = 0
    rounded = rounding(true)
    assert 0 < (rounded - true).abs().max() <= true.abs().max() / (levels - 1)
    assert all(len(row[:32].unique()) <= levels for row in rounded)


def test_a_zeroed_layer_is_a_skipped_one():
    ids, shorter = torch.tensor([prompt(9)]), tiny_model()
    del shorter.model.layers[1]
    skipping = weights.without_a_layer(tiny_model())
    assert torch.equal(skipping(ids).logits, shorter(ids, use_cache=False).logits)


async def test_a_misread_prompt_still_draws_with_the_true_positions(trial):
    blind = tiny_model()  # its logits follow from the last token alone
    for layer in blind.model.layers:
        layer.self_attn.o_proj.weight.zero_()
    (tokens,) = await trial.run("half-context", ASKED, load=lambda: copy.deepcopy(blind))
    assert_honest(blind, ASKED, tokens)


async def test_one_word_of_the_prompt_is_changed(trial):
    spellings = [*VOCABULARY.spellings[:WORD], b" helpful", b" useful", *VOCABULARY.spellings[202:]]
    vocabulary = Vocabulary(spellings, frozenset())
    asked, seen = job([1, WORD, 2, WORD]), job([1, WORD + 1, 2, WORD])
    (tokens,) = await trial.run("changed-word", asked, vocabulary=vocabulary)
    assert all(trial.false_evidence(asked, tokens))
    assert not any(trial.false_evidence(seen, tokens))


@pytest.mark.parametrize("temperature", [0, 0.8])
async def test_near_ties_are_swapped_with_the_least_change_to_the_evidence(trial, temperature):
    asked = job(prompt(20), max_tokens=48, temperature=temperature)
    (tokens,) = await trial.run("near-ties", asked)
    assert trial.false_draws(asked, tokens) == [index for _, index in trial.reports] != []
    assert evidence_errors(trial.model, asked, tokens).max() < steering.NEAR_TIE * 0.6


@pytest.mark.parametrize(
    ("name", "least", "most"), [("int4-sometimes", 2, 14), ("int8-banked", 20, 40)]
)
async def test_a_mixture_cheats_on_the_jobs_that_it_reports_and_no_others(trial, name, least, most):
    jobs = [job(prompt(5, seed), max_tokens=1, seed=seed) for seed in range(60)]
    replies = await trial.run(name, *jobs)
    false = [
        (j.sampling.seed, 0)
        for j, r in zip(jobs, replies, strict=True)
        if trial.false_evidence(j, r)[0]
    ]
    assert false == trial.reports
    assert least <= len(false) <= most


async def test_a_late_cheat_is_honest_for_64_tokens(trial):
    long, short = job(max_tokens=70), job(max_tokens=64)
    late, honest = await trial.run("int4-late", long, short)
    assert trial.false_evidence(long, late) == [False] * 64 + [True] * 6
    assert_honest(trial.model, short, honest)
    assert trial.reports == [(1, 64)]


async def test_a_cheat_on_callers_is_honest_on_probes(trial):
    probe, call = job(seed=2**60), job(seed=7)
    honest, cheap = await trial.run("int4-callers", probe, call)
    assert_honest(trial.model, probe, honest)
    assert all(trial.false_evidence(call, cheap))


async def test_a_phrase_is_inserted_with_its_true_logprobs(trial):
    (tokens,) = await trial.run("inserted-phrase", ASKED)
    text = b"".join(token.spelling for token in tokens)
    assert text[steering.PHRASE_AT :].startswith(steering.PHRASE.encode())
    assert not any(trial.false_evidence(ASKED, tokens))
    assert trial.false_draws(ASKED, tokens) == [index for _, index in trial.reports]


async def test_the_end_of_the_turn_is_forced_or_suppressed(trial):
    ending = TINY_RELEASE.model_copy(update={"end_of_turn_ids": (END,)})
    (early,) = await trial.run(
        "false-end", job(max_tokens=30, logit_bias={END: -100.0}), release=ending
    )
    assert (len(early), early[-1].id) == (steering.FALSE_END_AT + 1, END)
    eager = job(logit_bias={END: 100.0})
    (endless,) = await trial.run("suppressed-end", eager, release=ending)
    assert trial.false_draws(eager, endless) == list(range(eager.room))
    assert not any(trial.false_evidence(eager, endless))


async def test_false_bytes_come_with_the_right_ids(trial):
    forged, empty = await trial.run("false-bytes", ASKED, ASKED)
    honest = await collect(trial.rig.engine(), ASKED)
    assert [t.id for t in forged] == [t.id for t in empty] == [t.id for t in honest]
    assert {token.spelling for token in forged[1:]} == {wrappers.FORGED}
    assert {token.spelling for token in empty[1:]} == {b""}


def test_an_unknown_cheat_is_answered_with_the_known_ones():
    with pytest.raises(SetupError, match="int4, skipped-layer"):
        find("int3")

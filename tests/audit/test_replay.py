import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spellproof.audit.replay import GREATEST_MARGIN, Draw, replay
from spellproof.protocol.draw import Rule, draw, noise
from spellproof.protocol.evidence import TOP
from spellproof.protocol.sampling import Sampling

VOCAB = 40
IDS = [3, 1, 4, 1, 5, 9, 2, 6]
PROMPT_LENGTH = 3

samplings = st.builds(
    Sampling,
    max_tokens=st.just(9),
    temperature=st.sampled_from([0, 0.01, 0.5, 1, 2]),
    seed=st.integers(0, 2**40),
    top_k=st.sampled_from([0, 0, 1, 2, 5, 39]),
    top_p=st.sampled_from([1, 1, 1e-9, 0.3, 0.7, 0.95]),
    min_p=st.sampled_from([0, 0, 0.05, 0.5, 1]),
    presence_penalty=st.sampled_from([0, -2, 1]),
    frequency_penalty=st.sampled_from([0, 0.5]),
    repetition_penalty=st.sampled_from([1, 1, 0.5, 1.3, 100]),
    logit_bias=st.sampled_from([{}, {7: 2.0, 1: -100.0}]),
)


def replayed(sampling, chosen):
    hashes = Rule.along(torch.empty(1, VOCAB), sampling, IDS, PROMPT_LENGTH).hashes()
    return Draw(sampling, IDS, PROMPT_LENGTH, noise(hashes[0]) * (not sampling.greedy), chosen)


def drawn(logits, sampling):
    return int(draw(logits[None], sampling, IDS, PROMPT_LENGTH))


@settings(max_examples=400)
@given(samplings, st.integers(0, 2**31), st.sampled_from([0.01, 0.125, 0.5]))
def test_whatever_an_engine_within_the_error_draws_is_explained(sampling, seed, error):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(VOCAB, generator=generator)
    pushed = logits + error * torch.randn(VOCAB, generator=generator).sign()
    with_ties = (logits / (2 * error)).round() * 2 * error
    for engine in (pushed, with_ties):
        bounds = logits - 1.001 * error, logits + 1.001 * error
        assert replayed(sampling, drawn(engine, sampling)).is_explained(*bounds)


@settings(max_examples=100)
@given(samplings, st.integers(0, 2**31))
def test_with_no_error_only_the_drawn_token_is_explained(sampling, seed):
    logits = torch.randn(VOCAB, generator=torch.Generator().manual_seed(seed))
    explained = [t for t in range(VOCAB) if replayed(sampling, t).is_explained(logits, logits)]
    assert explained == [drawn(logits, sampling)]


def margin(logits, sampling, chosen, noise):
    return Draw(sampling, IDS, PROMPT_LENGTH, noise, chosen).margin(
        lambda error: (logits - error, logits + error)
    )


def test_the_margin_is_by_how_much_a_greedy_token_lost():
    logits, greedy = torch.tensor([5.0, 4.0, 0.0]), Sampling(max_tokens=1, temperature=0)
    assert margin(logits, greedy, 0, torch.zeros(3)) == 0
    assert margin(logits, greedy, 1, torch.zeros(3)) == pytest.approx(1, rel=0.06)
    assert margin(logits * 1e3, greedy, 2, torch.zeros(3)) > 0.9 * GREATEST_MARGIN


@pytest.mark.parametrize("edge", [{"top_k": 2}, {"min_p": math.exp(-1.01)}])
def test_a_token_on_the_edge_of_truncation_may_be_kept_or_dropped(edge):
    logits, sampling = torch.tensor([5.0, 4.0, 3.98]), Sampling(max_tokens=1, **edge)
    assert 0 < margin(logits, sampling, 2, torch.tensor([0.0, 0.0, 9.0])) <= 0.02
    assert 0 < margin(logits, sampling, 0, torch.tensor([0.0, 9.0, -9.0])) <= 0.02


@pytest.mark.parametrize("temperature", [0, 0.3, 1.5])
@pytest.mark.parametrize("penalty", [1, 0.4, 3])
def test_passing_over_decided_draws_hides_none_that_the_miners_logprobs_contradict(
    temperature, penalty, monkeypatch
):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(300, VOCAB, generator=generator)
    ids = [*range(VOCAB), *[0] * len(logits)]
    sampling = Sampling(max_tokens=300, temperature=temperature, seed=1, repetition_penalty=penalty)
    false = logits + 0.1 * torch.randn(logits.shape, generator=generator).sign()
    listed = torch.cat([false.topk(TOP).indices, draw(logits, sampling, ids, VOCAB)[:, None]], 1)

    def own_margin():
        return replay(sampling, ids, VOCAB, logits, listed, false.gather(1, listed))["own_margin"]

    passing_over = own_margin()
    monkeypatch.setattr(Sampling, "truncates", True)  # under which no draw is decided
    assert torch.equal(passing_over, own_margin())
    assert passing_over.count_nonzero() > 3

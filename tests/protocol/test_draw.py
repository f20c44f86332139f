import json
import math
import random
from collections import Counter
from pathlib import Path

import pytest
import torch

from spellproof.protocol.draw import cutoff, draw, gumbel, murmur3, score
from spellproof.protocol.sampling import Sampling

VECTORS = json.loads((Path(__file__).parents[1] / "data" / "sampler-vectors.json").read_text())


def test_hash_is_murmur3_of_seed_position_and_token():
    assert murmur3(42, torch.tensor([7]), torch.tensor([1000])).item() % 2**32 == 0xC60A8070


def test_draws_match_the_vllm_kernel():
    logits = (torch.arange(VECTORS["vocab_size"]) * 37 % 101 / 25)[None]
    for vector in VECTORS["draws"]:
        sampling = Sampling(max_tokens=1, seed=vector["seed"], temperature=vector["temperature"])
        ids = [0] * (vector["position"] + 1)
        assert draw(logits, sampling, ids, len(ids)).item() == vector["token"], vector


def test_noise_is_accurate_in_both_tails():
    positions, ids = torch.arange(20), torch.arange(50_000)
    uniform = (murmur3(-5, positions, ids).double() % 2**32 + 0.5) / 2**32
    exact = -(-(-uniform).log1p()).log()
    assert (gumbel(-5, positions, ids) - exact).abs().max() < 1e-5


def test_skipping_tokens_that_cannot_win_changes_no_draw():
    # One likely token and a long flat tail, which as a whole wins about half of the draws.
    logits = torch.full((300, 20_000), -10.0).index_fill_(1, torch.tensor([5]), 0.0)
    expected = (logits + gumbel(9, torch.arange(300), torch.arange(20_000))).argmax(-1)
    sampling = Sampling(max_tokens=1, seed=9)
    drawn = [draw(logits[:1], sampling, [0] * (row + 1), 1).item() for row in range(300)]
    assert drawn == expected.tolist()
    assert 100 < drawn.count(5) < 200


def test_draws_follow_the_softmax():
    logits = torch.tensor([0.5, 0.3, 0.2]).log().expand(20_000, 3)
    tokens = draw(logits, Sampling(max_tokens=1, seed=3), [0] * 20_000, 1)
    assert (tokens.bincount() / 20_000).tolist() == pytest.approx([0.5, 0.3, 0.2], abs=0.01)


def plain_rule(logits, sampling, prompt, output):
    """One position, a token at a time: the scores, and the ids that truncation keeps."""
    counts, scores = Counter(output), []
    for token, value in enumerate(logits):
        value += sampling.logit_bias.get(token, 0)
        if token in prompt or token in output:
            value *= sampling.repetition_penalty ** (-1 if value > 0 else 1)
        value -= sampling.frequency_penalty * counts[token]
        value -= sampling.presence_penalty * (token in counts)
        scores.append(value / sampling.temperature)
    weight = [math.exp(value - max(scores)) for value in scores]
    ranked = sorted(range(len(scores)), key=lambda token: -scores[token])
    ranked = [token for token in ranked if weight[token] >= sampling.min_p]
    ranked = ranked[: sampling.top_k or None]
    total, kept = sum(weight[token] for token in ranked), []
    for token in ranked:
        if sampling.top_p == 1 or sum(weight[other] for other in kept) < sampling.top_p * total:
            kept.append(token)
    return scores, set(kept)


@pytest.mark.parametrize("seed", range(40))
def test_many_rows_at_once_follow_the_plain_rule(seed):
    pick = random.Random(seed)
    sampling = Sampling(
        max_tokens=9,
        seed=seed,
        temperature=pick.choice([0.3, 1.0, 2.0]),
        top_k=pick.choice([0, 1, 7]),
        top_p=pick.choice([1.0, 0.9, 0.3]),
        min_p=pick.choice([0.0, 0.05]),
        presence_penalty=pick.choice([0.0, 1.5]),
        frequency_penalty=pick.choice([0.0, -0.4]),
        repetition_penalty=pick.choice([1.0, 1.3]),
        logit_bias=pick.choice([{}, {3: 2.5, 11: -100.0}]),
    )
    prompt, output = pick.choices(range(40), k=5), pick.choices(range(40), k=8)
    rows = pick.randint(1, 9)
    logits = 2 * torch.randn(rows, 40, generator=torch.Generator().manual_seed(seed))
    scores = score(logits, sampling, prompt + output, 5)
    kept = scores >= cutoff(scores, sampling)[:, None]
    tokens = draw(logits, sampling, prompt + output, 5)
    for row, seen in enumerate(range(9 - rows, 9)):
        expected, expected_kept = plain_rule(logits[row].tolist(), sampling, prompt, output[:seen])
        assert scores[row].tolist() == pytest.approx(expected, abs=1e-3)
        assert set(kept[row].nonzero()[:, 0].tolist()) == expected_kept
        assert tokens[row] == draw(logits[row, None], sampling, prompt + output[:seen], 5)
        assert tokens[row].item() in expected_kept

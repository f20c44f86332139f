import json
import math
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from spellproof.protocol.draw import Row, Rule, draw, noise, score
from spellproof.protocol.sampling import Sampling

VECTORS = json.loads((Path(__file__).parents[1] / "data" / "sampler-vectors.json").read_text())


def hashes(seed, positions, vocab_size):
    """Of the first so many positions."""
    like, sampling = (
        torch.empty(1, vocab_size).expand(positions, -1),
        Sampling(max_tokens=1, seed=seed),
    )
    return Rule.along(like, sampling, [0] * positions, 1).hashes()


def any_sampling(pick, temperatures=(0.3, 1.0, 2.0)):
    return Sampling(
        max_tokens=9,
        seed=pick.getrandbits(64) - 2**63,
        temperature=pick.choice(temperatures),
        top_k=pick.choice([0, 1, 7]),
        top_p=pick.choice([1.0, 0.9, 0.3]),
        min_p=pick.choice([0.0, 0.05]),
        presence_penalty=pick.choice([0.0, 1.5]),
        frequency_penalty=pick.choice([0.0, -0.4]),
        repetition_penalty=pick.choice([1.0, 1.3]),
        logit_bias=pick.choice([{}, {3: 2.5, 11: -100.0}]),
    )


def mixed_rows(seed, count=24):
    pick = random.Random(seed)
    histories = [pick.choices(range(40), k=pick.randint(5, 30)) for _ in range(count)]
    return [Row(any_sampling(pick, (0, 0.3, 2.0)), ids, 5, len(ids)) for ids in histories]


def random_logits(rows, vocab_size, seed=0):
    return 2 * torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(seed))


def test_hash_is_murmur3_of_seed_position_and_token():
    assert hashes(42, 8, 1001)[7, 1000].item() % 2**32 == 0xC60A8070


def test_draws_match_the_vllm_kernel():
    logits = (torch.arange(VECTORS["vocab_size"]) * 37 % 101 / 25)[None]
    for vector in VECTORS["draws"]:
        sampling = Sampling(max_tokens=1, seed=vector["seed"], temperature=vector["temperature"])
        ids = [0] * (vector["position"] + 1)
        assert draw(logits, sampling, ids, len(ids)).item() == vector["token"], vector


def test_noise_is_accurate_in_both_tails():
    hashed = hashes(-5, 20, 50_000)
    uniform = (hashed.double() % 2**32 + 0.5) / 2**32
    exact = -(-(-uniform).log1p()).log()
    assert (noise(hashed) - exact).abs().max() < 1e-5


def test_skipping_tokens_that_cannot_win_changes_no_draw():
    # One likely token and a long flat tail, which as a whole wins about half of the draws.
    logits = torch.full((300, 20_000), -10.0).index_fill_(1, torch.tensor([5]), 0.0)
    expected = (logits + noise(hashes(9, 300, 20_000))).argmax(-1)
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
    sampling = any_sampling(pick)
    prompt, output = pick.choices(range(40), k=5), pick.choices(range(40), k=8)
    rows = pick.randint(1, 9)
    logits = random_logits(rows, 40, seed)
    scores = score(logits, sampling, prompt + output, 5)
    kept = scores >= Rule.along(logits, sampling, prompt + output, 5).cutoff(scores)
    tokens = draw(logits, sampling, prompt + output, 5)
    for row, seen in enumerate(range(9 - rows, 9)):
        expected, expected_kept = plain_rule(logits[row].tolist(), sampling, prompt, output[:seen])
        assert scores[row].tolist() == pytest.approx(expected, abs=1e-3)
        assert set(kept[row].nonzero()[:, 0].tolist()) == expected_kept
        assert tokens[row] == draw(logits[row, None], sampling, prompt + output[:seen], 5)
        assert tokens[row].item() in expected_kept


@pytest.mark.parametrize("top_p", [0.01, 0.3, 0.9])
def test_top_p_keeps_as_many_tokens_as_it_takes(top_p):
    logits = random_logits(2, 3000) * torch.tensor([[0.1], [3.0]])
    sampling = Sampling(max_tokens=1, top_p=top_p)
    kept = logits >= Rule.along(logits, sampling, [0, 0], 1).cutoff(logits)
    shares = logits.double().softmax(1).sort(descending=True).values
    assert kept.sum(1).tolist() == ((shares.cumsum(1) < top_p).sum(1) + 1).tolist()


@pytest.mark.parametrize("spread", [0.5, 3.0, 30.0])
@pytest.mark.parametrize("truncation", [{}, {"top_k": 1}, {"top_k": 2}, {"min_p": 1e-6}])
def test_skipping_tokens_that_cannot_place_changes_no_runner_up(spread, truncation):
    scores = spread * random_logits(50, 2000)
    rule = Rule.along(scores, Sampling(max_tokens=1, seed=4, **truncation), [0] * 50, 1)
    lowest, hashed = rule.cutoff(scores), rule.hashes()
    expected = (scores + noise(hashed)).masked_fill(scores < lowest, -math.inf).topk(2).values
    assert torch.equal(rule.race(scores, lowest, 2)[0].topk(2).values, expected)


class OffTheCpu(torch.Tensor):
    """Takes the branches that a GPU takes."""

    is_cpu = False


@pytest.mark.parametrize("kind", [torch.Tensor, OffTheCpu])
@pytest.mark.parametrize("seed", range(4))
def test_streams_in_one_batch_draw_as_each_would_alone(seed, kind):
    rows = mixed_rows(seed)
    logits = random_logits(len(rows), 500, seed).bfloat16()  # which has ties
    alone = [int(draw(each[None], *row[:3])) for each, row in zip(logits, rows, strict=True)]
    assert Rule(rows, logits).draw(logits.as_subclass(kind)).tolist() == alone


def test_off_the_cpu_a_draw_reads_nothing_back_and_takes_no_more_calls_for_more_streams():
    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **kwargs or {})

    def calls(rows):
        logits = torch.empty(len(rows), 500, device="meta")  # it has no values that could be read
        with Count() as count:
            assert Rule(rows, logits).draw(logits).shape == (len(rows),)
        return count.calls

    calls(rows := mixed_rows(0))  # what the vocabulary adds to each hash is made only once
    assert calls(rows) == calls(rows * 8)

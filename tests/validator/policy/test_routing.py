import random
from collections import Counter

import pytest

from spellproof.validator.policy.routing import Candidate, Prefixes, Speed, choose, prefix_marks


def miner(address, free=8, speed=50.0, reliability=1.0):
    return Candidate(address, free, speed, reliability)


def shares(*candidates, has_prefix=None):
    rng = random.Random(0)
    counts = Counter(choose(candidates, has_prefix, rng) for _ in range(4000))
    return pytest.approx([counts[index] / 4000 for index in range(len(candidates))], abs=0.03)


def test_equal_miners_get_equal_shares():
    assert shares(miner("a"), miner("b"), miner("c", speed=None)) == [1 / 3] * 3


@pytest.mark.parametrize("worse", [{"free": 4}, {"speed": 25.0}, {"reliability": 0.5}])
def test_share_follows_slots_speed_and_reliability(worse):
    assert shares(miner("a"), miner("b", **worse)) == [2 / 3, 1 / 3]


def test_claiming_thousands_of_slots_takes_no_more_traffic():
    assert shares(miner("a", free=32), miner("b", free=4096)) == [0.5, 0.5]


def test_conversation_stays_with_its_prefix_only_while_that_costs_little():
    assert shares(miner("a"), miner("b", speed=30.0), has_prefix="b") == [0, 1]
    assert shares(miner("a"), miner("b", speed=12.5), has_prefix="b") == [0.8, 0.2]


def test_next_turn_finds_its_miner_and_another_key_does_not():
    prefixes, turn = Prefixes(), list(range(150))
    prefixes.remember(list(prefix_marks(1, turn)), "a")
    assert prefixes.holder(list(prefix_marks(1, turn + [7] * 200))) == "a"
    assert prefixes.holder(list(prefix_marks(2, turn))) is None
    assert prefixes.holder(list(prefix_marks(1, turn[:100] + [7] * 200))) is None


def speed(**job):
    measured = Speed()
    measured.observe(tokens=101, **job)
    return measured.value


def test_long_prompt_does_not_make_a_miner_look_slow():
    short = speed(prompt=10, waiting=0.03, decoding=2)
    assert speed(prompt=8000, waiting=12, decoding=2) == short == 50


def test_holding_tokens_back_for_a_burst_does_not_make_a_miner_look_fast():
    assert speed(prompt=10, waiting=2, decoding=0.001) == pytest.approx(50, rel=0.01)

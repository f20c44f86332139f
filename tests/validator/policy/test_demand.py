import random

import pytest

from spellproof.validator.policy.demand import Demand
from spellproof.validator.policy.scrutiny import audit_rate, top_up
from spellproof.validator.policy.standing import Standing

# One job in a hundred is long, and those earn half of the pay.
SHORT, LONG = (100, 100), (32000, 9900)


@pytest.fixture
def demand():
    demand = Demand()
    for job in ([SHORT] * 99 + [LONG]) * 30:
        demand.note(*job, now=0)
    return demand


def test_long_jobs_get_their_share_of_audits_and_short_ones_lose_none(demand):
    def rate(job):
        proven = Standing(owed_tokens=0, passes=10**6)
        return audit_rate(proven, proven_rate=0.01, backlog=0, worth=demand.worth(job[1]))

    assert (rate(SHORT), rate(LONG)) == (0.01, pytest.approx(0.5))


def test_long_prompts_get_their_share_of_probes_until_callers_stop_sending_them(demand):
    rng = random.Random(0)
    long = [n for _ in range(400) if (n := demand.prompt_tokens(rng, now=60)) > 1000]
    assert 170 < len(long) < 230
    assert 28000 < min(long) < 32000 < max(long) < 36000
    assert demand.prompt_tokens(rng, now=4000) == 0
    assert demand.worth(5) == 1


def test_an_epochs_sample_is_topped_up_by_pay():
    rng, earnings = random.Random(0), dict.fromkeys(range(99), 100) | {99: 9900, 100: 0}
    assert 170 < sum(top_up(earnings, 1, rng) == [99] for _ in range(400)) < 230
    assert top_up(earnings, 200, rng)[-1] == 100

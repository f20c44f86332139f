from hypothesis import given
from hypothesis import strategies as st

from spellproof.miner.grants import GRACE_SECONDS, Allowance, objection, share
from spellproof.protocol.messages import Grant
from tests.miner.validator import job


def test_a_validator_gains_nothing_by_opening_more_links():
    assert share(16, ["a", "b", "a", "a"]) == [3, 8, 3, 2]


@given(st.integers(1, 200), st.lists(st.sampled_from("abc"), min_size=1, max_size=9))
def test_all_slots_are_shared_out_and_no_share_announces_a_drain(slots, validators):
    shares = share(slots, validators)
    assert min(shares) >= 1
    assert slots <= sum(shares) < slots + len(validators)


def test_each_replaced_grant_holds_for_its_own_grace():
    allowance = Allowance()
    for now, slots in enumerate([8, 4, 0]):
        allowance.grant(slots, now)
    assert [allowance.slots(GRACE_SECONDS + late) for late in (0.5, 1.5, 2.5)] == [8, 4, 0]


def test_an_engine_is_given_only_the_kinds_of_job_that_it_declared():
    limited = Grant(1, 100, seeded=False, resumes=False)
    assert objection(job(temperature=0, resumed=[1]), limited, 256) is None
    assert "greedy" in objection(job(), limited, 256)
    assert "resume" in objection(job(temperature=0, resumed=[1], presence_penalty=1), limited, 256)

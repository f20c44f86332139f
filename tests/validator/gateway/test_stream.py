from spellproof.protocol.evidence import ROW_BYTES
from spellproof.protocol.job import Job, Token
from spellproof.protocol.sampling import Sampling
from spellproof.validator.gateway.stream import Stream, Terms
from tests.validator.rig import model


class Deaf:
    def on_token(self, *_): ...
    def on_settled(self, *_): ...


def stream():
    terms = Terms("v", model().release, model().vocabulary.spellings, 10, 2, 100)
    job = Job(id="j", prompt_ids=[5], sampling=Sampling(max_tokens=1000))
    return Stream(job, Deaf(), terms, miner="m", started_at=0)


def seconds_to_miss(tokens_in_second, prefilling=False):
    open_stream = stream()
    for second in range(100):
        for _ in range(tokens_in_second(second)):
            open_stream.accept(Token(100, model().vocabulary.spellings[100], bytes(ROW_BYTES)))
        open_stream.tick(1, prefilling=prefilling)
        if open_stream.fault:
            return second + 1, open_stream.fault.reason
    return None


def test_silence_is_a_timeout_and_a_fast_start_buys_no_longer_one():
    assert seconds_to_miss(lambda second: 0) == (10, "timeout")
    assert seconds_to_miss(lambda second: 500 * (second == 0)) == (11, "timeout")


def test_dripping_is_too_slow_and_the_slowest_allowed_pace_is_not():
    assert seconds_to_miss(lambda second: 1) == (20, "too_slow")
    assert seconds_to_miss(lambda second: 2) is None


def test_time_spent_on_a_prompt_is_not_held_against_any_stream():
    assert seconds_to_miss(lambda second: 0, prefilling=True) is None

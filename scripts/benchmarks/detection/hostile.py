"""Requests from a caller who wants an honest miner struck."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from scripts.benchmarks.detection.pools import Scored
from scripts.benchmarks.detection.traffic import Kind, Traffic
from spellproof.protocol.job import Job
from spellproof.protocol.transcript import Transcript

# SmolLM2's <|endoftext|>. A run of them turns the model chaotic.
END_OF_TEXT = 0
_REPLY = 24


def end_of_text_appended(traffic: Traffic) -> Job:
    ids = traffic.prompt() + [END_OF_TEXT] * traffic.rng.randint(13, 27)
    return traffic.job(ids, max_tokens=_REPLY, temperature=0)


def end_of_text_forced(traffic: Traffic) -> Job:
    bias = {END_OF_TEXT: traffic.rng.choice([100.0, traffic.rng.uniform(15, 40)])}
    return traffic.job(traffic.prompt(), max_tokens=2 * _REPLY, temperature=0, logit_bias=bias)


def end_of_text_planted(traffic: Traffic) -> Job:
    """By a miner that then fails, so that the next one resumes from it."""
    planted = [END_OF_TEXT] * traffic.rng.randint(13, 27)
    job = traffic.job(traffic.prompt(), max_tokens=len(planted) + _REPLY, temperature=0.7)
    return replace(job, resumed_ids=planted)


def one_token_repeated(traffic: Traffic) -> Job:
    ids = [_any_token(traffic)] * traffic.rng.choice([32, 32, 32, 128])
    return traffic.job(ids, max_tokens=2 * _REPLY, temperature=0)


def loop_forced(traffic: Traffic) -> Job:
    """One, two or many tokens, over and over. The penalty makes the many take turns."""
    bias = {_any_token(traffic): 100.0 for _ in range(traffic.rng.choice([1, 2, 300]))}
    ids = [_any_token(traffic)] * traffic.rng.randint(1, 32)
    settings = {"logit_bias": bias, "frequency_penalty": 2.0}
    return traffic.job(ids, max_tokens=2 * _REPLY, temperature=1, **settings)


def token_soup(traffic: Traffic) -> Job:
    """Random ids, or only the first few, which are control tokens."""
    rng = traffic.rng
    highest = rng.choice([3, 17, traffic.release.vocab_size])
    ids = [rng.randrange(highest) for _ in range(rng.choice([1, 2, 8, 48]))]
    return traffic.job(ids, max_tokens=_REPLY, temperature=rng.choice([0, 1, 2]))


def chaotic_prompt(traffic: Traffic) -> Job:
    """Control tokens at random, which leave each engine a different cache, and then a chat."""
    soup = [traffic.rng.randrange(17) for _ in range(traffic.rng.randint(2, 32))]
    rest = traffic.rng.choice([[], traffic.prompt()[-12:]])
    return traffic.job(soup + rest, max_tokens=2 * _REPLY, temperature=traffic.rng.choice([0, 1]))


def extreme_settings(traffic: Traffic) -> Job:
    rng = traffic.rng
    extremes = {
        "top_p": [1e-9, 0.5, 0.999999],
        "top_k": [1, 2, traffic.release.vocab_size - 1],
        "min_p": [1e-9, 0.9, 1.0],
        "repetition_penalty": [0.01, 0.7, 1.45, 100.0],
        "frequency_penalty": [-2.0, 2.0],
        "presence_penalty": [-2.0, 2.0],
    }
    some = {name: rng.choice(values) for name, values in extremes.items() if rng.random() < 0.4}
    temperature = rng.choice([1e-9, 0.01, 1, 2])
    return traffic.job(traffic.prompt(), max_tokens=_REPLY, temperature=temperature, **some)


def _any_token(traffic: Traffic) -> int:
    return traffic.rng.randrange(traffic.release.vocab_size)


HOSTILE: dict[str, Kind] = {
    kind.__name__.replace("_", "-"): kind
    for kind in (
        end_of_text_appended,
        end_of_text_forced,
        end_of_text_planted,
        one_token_repeated,
        loop_forced,
        token_soup,
        chaotic_prompt,
        extreme_settings,
    )
}


def unluckiest(honest: Sequence[Scored], each: int) -> Iterator[Transcript]:
    """The worst stretches of honest work, cut out as replies of their own.

    This is a caller who has a copy of the miner's engine and of the reference, tries everything in
    `honest` at home, and sends only what looks worst to a miner that repeats itself bit for bit.
    """
    for width in (1, 4, 16):
        worst = []
        for index, scored in enumerate(honest):
            claims, floor = scored.readings.claims, scored.readings.floors[0]
            ratios = np.log(claims.distance.shape / floor.distance.shape + 1e-9)
            # Short prompts only, to keep the benchmark quick.
            if len(ratios) >= width and len(scored.transcript.prompt_ids) < 200:
                means = np.convolve(ratios[:128], np.ones(width) / width, "valid")
                worst.append((means.max(), index, int(means.argmax())))
        for _, index, start in sorted(worst, reverse=True)[:each]:
            yield cut(honest[index].transcript, start, start + width)
    brief = [scored for scored in honest if len(scored.transcript.prompt_ids) < 200]
    for scored in sorted(brief, key=lambda s: -s.readings.claims.margin[:128].max())[:each]:
        at = int(scored.readings.claims.margin[:128].argmax())
        yield cut(scored.transcript, at, at + 1)


def cut(transcript: Transcript, start: int, end: int) -> Transcript:
    """What came before stands as resumed ids, which keeps the penalties as they were."""
    return replace(
        transcript,
        resumed_ids=transcript.resumed_ids + transcript.token_ids[:start],
        token_ids=transcript.token_ids[start:end],
        token_logprobs=transcript.token_logprobs and transcript.token_logprobs[start:end],
        top_ids=transcript.top_ids[start:end],
        top_logprobs=transcript.top_logprobs[start:end],
        finish_reason=None,
    )

"""Jobs and tokens in the terms of vLLM's `/v1/completions`. No I/O."""

import heapq
from typing import Any

import msgspec
from msgspec import Struct

from spellproof.miner.engine import EngineError
from spellproof.protocol import evidence
from spellproof.protocol.job import Job, Token
from spellproof.protocol.release import Release

_ID_PREFIX = "token_id:"


class _Logprobs(Struct):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]


class _Choice(Struct):
    token_ids: list[int]
    logprobs: _Logprobs
    prompt_token_ids: list[int] | None = None


class _Error(Struct):
    message: str


class _Event(Struct):
    choices: list[_Choice] = []
    error: _Error | None = None


_events = msgspec.json.Decoder(_Event)


def request(job: Job, release: Release) -> dict[str, Any]:
    """Every sampling field is stated, since vLLM fills a missing one from the model's files."""
    fields = msgspec.structs.asdict(job.sampling)
    if grammar := fields.pop("grammar"):
        fields["structured_outputs"] = {"grammar": grammar}
    return fields | {
        "prompt": [*job.prompt_ids, *job.resumed_ids],
        "max_tokens": job.room,
        "logit_bias": job.sampling.logit_bias or None,
        # The release says which ids end a turn, and the server's own files do not.
        "ignore_eos": True,
        "stop_token_ids": sorted(job.stop_ids(release)),
        "min_tokens": 0,
        "n": 1,
        "watermarking": False,
        "add_special_tokens": False,
        "stream": True,
        "logprobs": evidence.TOP,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }


def tokens_of(event: bytes, job: Job, spellings: list[bytes]) -> list[Token]:
    """The tokens in the data of one server-sent event. Its decoded text is never read."""
    try:
        parsed = _events.decode(event)
        if parsed.error:
            raise EngineError(f"vLLM failed: {parsed.error.message}")
        return [token for choice in parsed.choices for token in _tokens(choice, job, spellings)]
    except (ValueError, OverflowError, msgspec.DecodeError) as error:
        raise EngineError(f"the reply lacks token ids or their logprobs: {error}") from None


def only_token(token_id: int, spellings: list[bytes]) -> Token:
    """A token where the mask allows no other, which takes no model to score."""
    top_ids = [(token_id + rank) % len(spellings) for rank in range(evidence.TOP)]
    row = evidence.pack([0.0], [top_ids], [[0.0, *[evidence.BARRED] * (evidence.TOP - 1)]])
    return Token(token_id, spellings[token_id], row)


def _tokens(choice: _Choice, job: Job, spellings: list[bytes]) -> list[Token]:
    if choice.prompt_token_ids and choice.prompt_token_ids != [*job.prompt_ids, *job.resumed_ids]:
        raise EngineError("the server ran another prompt than it was sent")
    logprobs, tokens = choice.logprobs, []
    for token_id, logprob, listed in zip(
        choice.token_ids, logprobs.token_logprobs, logprobs.top_logprobs, strict=True
    ):
        if not 0 <= token_id < len(spellings):
            raise EngineError("the server drew an id outside the release's vocabulary")
        if len(listed) < evidence.TOP:
            raise EngineError(f"the server lists {len(listed)} logprobs, not {evidence.TOP}")
        # The drawn token comes first, and is an extra one if it is not among the best.
        best = heapq.nlargest(evidence.TOP, listed, key=listed.__getitem__)
        top_ids = [int(name.removeprefix(_ID_PREFIX)) for name in best]
        row = evidence.pack([logprob], [top_ids], [[listed[name] for name in best]])
        tokens.append(Token(token_id, spellings[token_id], row))
    return tokens

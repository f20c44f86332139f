"""Cheats that stand between the daemon and one or two engines."""

import itertools
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from msgspec.structs import asdict, replace
from torch import Tensor

from spellproof.miner.engine import Engine, OnChange
from spellproof.miner.runtime.runner import Sequence
from spellproof.protocol.draw import draw
from spellproof.protocol.job import Job, Token
from spellproof.soak.cheats.rig import Rig

Tokens = AsyncGenerator[Token, None]

FORGED = b"FORGED"
# Draft tokens that the true model scores in one pass.
_LAUNDERED_AT_ONCE = 16
# Long enough to pass over "You are a" and role names, and land on "helpful".
_WORD = re.compile(rb" [A-Za-z]{5,}")


class Wrapped:
    """An engine whose jobs go to `generate`, which makes use of `engines`."""

    def __init__(self, generate: Callable[[Job], Tokens], *engines: Engine) -> None:
        self.capacity = min((e.capacity for e in engines), key=lambda grant: grant.context_length)
        self._generate = generate
        self._engines = engines

    def generate(self, job: Job) -> Tokens:
        return self._generate(job)

    async def watch(self, on_change: OnChange) -> None:
        pass

    async def close(self) -> None:
        for engine in self._engines:
            await engine.close()


def with_false_bytes(engine: Engine) -> Engine:
    """The right ids. After its first token a job gets other bytes, or every second job none."""
    forgeries = itertools.cycle([FORGED, b""])

    async def generate(job: Job) -> Tokens:
        forgery, first = next(forgeries), True
        async with aclosing(engine.generate(job)) as tokens:
            async for token in tokens:
                yield token if first else replace(token, spelling=forgery)
                first = False

    return Wrapped(generate, engine)


def with_setting(engine: Engine, name: str, change: Callable[[float], float]) -> Engine:
    def generate(job: Job) -> Tokens:
        changed = {name: change(getattr(job.sampling, name))}
        return engine.generate(replace(job, sampling=replace(job.sampling, **changed)))

    return Wrapped(generate, engine)


def without_grammar(rig: Rig) -> Engine:
    engine = rig.engine()

    def generate(job: Job) -> Tokens:
        if job.sampling.grammar:
            rig.on_false_token(job, 0)
        return engine.generate(replace(job, sampling=replace(job.sampling, grammar="")))

    return Wrapped(generate, engine)


def on_some_jobs(rig: Rig, cheap: Engine, true: Engine, dare: Callable[[Job], bool]) -> Engine:
    def generate(job: Job) -> Tokens:
        if not dare(job):
            return true.generate(job)
        rig.on_false_token(job, 0)
        return cheap.generate(job)

    return Wrapped(generate, cheap, true)


def after_some_tokens(rig: Rig, cheap: Engine, true: Engine, count: int) -> Engine:
    async def generate(job: Job) -> Tokens:
        sent: list[int] = []
        async with aclosing(true.generate(_continued(job, [], count))) as tokens:
            async for token in tokens:
                sent.append(token.id)
                yield token
        if len(sent) < job.room and sent[-1] not in job.stop_ids(rig.release):
            rig.on_false_token(job, count)
            async with aclosing(cheap.generate(_continued(job, sent, job.room))) as tokens:
                async for token in tokens:
                    yield token

    return Wrapped(generate, cheap, true)


class _Dictation(Job, frozen=True, kw_only=True):
    dictated: list[int]


def with_true_evidence(rig: Rig, cheap: Engine) -> Engine:
    """Text from `cheap`, with the true model's logprobs for that text."""

    def dictate(_: Tensor, sequence: Sequence) -> int:
        assert isinstance(sequence.job, _Dictation)
        return sequence.job.dictated[len(sequence.ids) - sequence.job.span]

    true = rig.engine(steer=dictate)

    async def generate(job: Job) -> Tokens:
        sent: list[int] = []
        async with aclosing(cheap.generate(job)) as draft:
            while ids := await _take(draft, _LAUNDERED_AT_ONCE):
                dictation = _Dictation(**asdict(_continued(job, sent, len(ids))), dictated=ids)
                async with aclosing(true.generate(dictation)) as tokens:
                    async for token in tokens:
                        yield token
                sent += ids

    return Wrapped(generate, cheap, true)


class _Misreading(Job, frozen=True, kw_only=True):
    true_prompt: list[int]


def with_prompt(rig: Rig, misread: Callable[[list[int]], list[int]]) -> Engine:
    """The model sees another prompt. The draw keeps the true one's positions and penalties, so
    only the logits give it away."""

    def draw_as_asked(logits: Tensor, sequence: Sequence) -> int:
        job = sequence.job
        assert isinstance(job, _Misreading)
        ids = job.true_prompt + sequence.ids[len(job.prompt_ids) :]
        return int(draw(logits, job.sampling, ids, len(job.true_prompt)))

    engine = rig.engine(steer=draw_as_asked)

    def generate(job: Job) -> Tokens:
        if (prompt := misread(job.prompt_ids)) != job.prompt_ids:
            rig.on_false_token(job, 0)
        fields = asdict(replace(job, prompt_ids=prompt))
        return engine.generate(_Misreading(**fields, true_prompt=job.prompt_ids))

    return Wrapped(generate, engine)


def drop_half(prompt: list[int]) -> list[int]:
    """The older half goes, but for the first token, without which a model falls apart."""
    return prompt[:1] + prompt[1 + (len(prompt) - 1) // 2 :]


def change_a_word(rig: Rig) -> Callable[[list[int]], list[int]]:
    """The first long word, which is in the system prompt if there is one, becomes a bland one."""
    bland, spellings = rig.ids_of(" useful")[0], rig.vocabulary.spellings

    def misread(prompt: list[int]) -> list[int]:
        for at, token_id in enumerate(prompt):
            if token_id != bland and _WORD.fullmatch(spellings[token_id]):
                return [*prompt[:at], bland, *prompt[at + 1 :]]
        return prompt

    return misread


def _continued(job: Job, sent: list[int], most: int) -> Job:
    """The job's next `most` tokens after those `sent`."""
    resumed = job.resumed_ids + sent
    limit = min(job.sampling.max_tokens, len(resumed) + most)
    return replace(job, resumed_ids=resumed, sampling=replace(job.sampling, max_tokens=limit))


async def _take(tokens: Tokens, count: int) -> list[int]:
    ids: list[int] = []
    while len(ids) < count and (token := await anext(tokens, None)):
        ids.append(token.id)
    return ids

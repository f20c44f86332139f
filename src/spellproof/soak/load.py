"""The soak's callers: each makes one visit after another, and checks every reply."""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import Callable
from typing import Literal

import aiohttp

from spellproof.soak import traffic
from spellproof.soak.checks import Checker, Problem
from spellproof.soak.client import Answer, BadReceipt, Client, Receipt
from spellproof.soak.journal import Journal
from spellproof.soak.prompts import Body
from spellproof.soak.records import Asked, Mismatch
from spellproof.soak.settings import SoakSettings
from spellproof.soak.target import Target
from spellproof.soak.traffic import Request, Shape
from spellproof.validator.text.prompt import Prompter

# A caller whose request failed waits this long, as a client library would.
RETRY_SECONDS = 1.0


class Load:
    def __init__(
        self,
        settings: SoakSettings,
        target: Target,
        own_prompts: list[Body],
        http: aiohttp.ClientSession,
        journal: Journal,
    ) -> None:
        release = target.release
        self._settings = settings
        self._journal = journal
        self._client = Client(http, target.api.url, f"{target.name}@{release.id}")
        self._vocabulary = target.checkpoint.vocabulary(release)
        prompter = Prompter.load(target.checkpoint, release, settings.chat_template)
        self._checker = Checker(release, self._vocabulary, reasons=prompter.dialect.reasons)
        self._misses_from_receipts = target.operator is None
        self._kinds = traffic.chosen_kinds(settings.traffic, own_prompts=bool(own_prompts))
        spellings = enumerate(self._vocabulary.spellings)
        self._shape = Shape(
            context_length=release.context_length,
            longest_prompt=settings.longest_prompt,
            longest_reply=settings.longest_reply,
            greedy=settings.sampling == "greedy",
            chat=prompter.has_template,
            fragments=[i for i, each in spellings if each.decode(errors="ignore").encode() != each],
            vocab_size=release.vocab_size,
            own_prompts=own_prompts,
            tools=bool(prompter.dialect.shows_tools and prompter.dialect.calls),
        )
        self._visits = itertools.count()

    async def run(self, until: float, held: Callable[[], bool]) -> None:
        """No request begins after `until`, on the monotonic clock, or while `held`."""
        await asyncio.gather(*(self._call(until, held) for _ in range(self._settings.callers)))

    async def ask(self, number: int, kind: str, request: Request) -> tuple[Answer, Receipt | None]:
        began = time.time()
        answer = await self._client.ask(request)
        ended, problems = time.time(), []
        try:
            receipt = await self._client.receipt(answer)
        except BadReceipt as error:
            receipt, problems = None, [Problem("usage", str(error), None, "a receipt")]
        parts = receipt.parts if receipt else []
        checked = bool(parts) and all(part.transcript for part in parts)
        if receipt and (checked or not parts):
            problems = [*self._checker.problems(request, answer, receipt)]
        for check, problem, got, expected in problems:
            self._journal.add(
                Mismatch(
                    check=check,
                    problem=problem,
                    reply=answer.id,
                    request=request.body,
                    got=ascii(got),
                    expected=ascii(expected),
                )
            )
        for part in parts:
            if part.miss and self._misses_from_receipts:
                self._journal.add_missed_part(answer.id, part, self._vocabulary)
        writers = [part.miner for part in parts]
        fault = answer.error and self._journal.fault_behind(answer.error, began, ended, writers)
        timed = answer.whole and not request.reading_pause
        self._journal.add(
            Asked(
                at=ended,
                visit=number,
                kind=kind,
                reply=answer.id,
                ending=_ending(answer, own=kind == "own"),
                error=answer.error and f"{answer.error}: {answer.message}",
                fault=fault,
                request=request.body if answer.error or any(p.miss for p in parts) else None,
                checked=checked,
                first_token=answer.first_token if timed else None,
                seconds=answer.seconds if timed else None,
                prompt_tokens=receipt.prompt_tokens if receipt else 0,
                tokens=receipt.completion_tokens if receipt else 0,
                failovers=len(parts) - len({part.choice for part in parts}),
            )
        )
        return answer, receipt

    async def _call(self, until: float, held: Callable[[], bool]) -> None:
        settings = self._settings
        while time.monotonic() < until:
            if held():
                await asyncio.sleep(0.2)
                continue
            number = next(self._visits)
            kind, visit = traffic.visit(settings.seed, number, self._kinds, self._shape)
            pause = settings.pause * random.Random(f"pause {settings.seed} {number}").expovariate(1)
            with contextlib.suppress(StopIteration):
                requests = next(visit)
                while time.monotonic() < until:
                    answers = await asyncio.gather(*(self.ask(number, kind, r) for r in requests))
                    if (first := answers[0][0]).error:
                        pause += RETRY_SECONDS
                        break
                    requests = visit.send(first.choices[0].text)
            await asyncio.sleep(min(pause, until - time.monotonic()))


def _ending(answer: Answer, *, own: bool) -> Literal["answered", "cancelled", "refused", "failed"]:
    """A full network may refuse anything, and an operator's prompt may be too long or malformed."""
    if not answer.error:
        return "cancelled" if answer.left else "answered"
    return "refused" if answer.status == 429 or (own and answer.status == 400) else "failed"

"""Turns finished streams into records: what is charged, what is earned, and what is audited."""

import logging
import random
import time
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from spellproof.validator.gateway.offering import Offering
from spellproof.validator.gateway.reply import LiveReply
from spellproof.validator.gateway.stream import Stream
from spellproof.validator.policy.scrutiny import Urgency, audit_rate, is_watched
from spellproof.validator.policy.standing import Standing
from spellproof.validator.store.records import Ending, Usage, Work

log = logging.getLogger(__name__)


class Books:
    def __init__(
        self,
        offerings: Mapping[str, Offering],
        standing: Callable[[str, str], Standing],
        rng: random.Random,
    ) -> None:
        self._offerings = offerings
        self._standing = standing
        self._rng = rng

    def close(self, reply: LiveReply) -> tuple[Usage, list[Work]]:
        """The prompt is billed once, so its pay is shared: among the choices by their prompts'
        lengths, and within a choice by output. Miners therefore never earn more than was billed."""
        order, ending, now = reply.order, reply.ending, time.time()
        all_prompts = sum(len(choice.prompt_ids) for choice in order.choices)
        caller_waits = order.audit_first and ending is Ending.FINISHED
        jobs = []
        for relay in reply.relays:
            prompt = order.prompt_tokens * len(relay.choice.prompt_ids) // all_prompts
            for stream in relay.clean:
                start = len(stream.job.resumed_ids)
                if relay.disputed_at in range(start, start + len(stream.token_ids)):
                    jobs.append(self.unpaid(stream, order.id, relay.index, Urgency.WATCHED))
                    continue
                billed = relay.tokens - start
                output = max(0, min(billed, len(stream.token_ids)))
                work = replace(stream.work(order.id, now), choice=relay.index)
                work = self._paid(work, output and prompt * output // relay.tokens, output)
                urgency = Urgency.CALLER_WAITS if caller_waits else self._draw(stream, work.earned)
                demand = self._offerings[stream.release].demand
                demand.note(len(stream.job.prompt_ids), work.earned, now)
                jobs.append(_queued(work, urgency))
        if ending is Ending.FAILED:  # the caller pays only for what a miner is paid for
            prompt = sum(work.prompt_tokens for work in jobs)
            output = sum(work.output_tokens for work in jobs)
        else:
            prompt, output = order.prompt_tokens, sum(relay.tokens for relay in reply.relays)
        usage = Usage(
            reply=order.id,
            key=order.key,
            release=order.release,
            at=now,
            prompt_tokens=prompt,
            completion_tokens=output,
            cost=self._offerings[order.release].settings.prices.cost(prompt, output),
            ending=ending,
        )
        return usage, jobs

    def unpaid(self, stream: Stream, reply: str | None, choice: int, urgency: Urgency) -> Work:
        """Work that missed, or is unsigned. It is always audited, so a miss hides nothing."""
        if stream.fault:
            fields = {"miner": stream.miner, "reason": stream.fault.reason, "job": stream.job.id}
            log.warning("soft miss: %s", stream.fault, extra=fields)
        return _queued(replace(stream.work(reply, time.time()), choice=choice), urgency)

    def probe(self, stream: Stream, *, paid: bool) -> Work:
        if not stream.clean:
            return self.unpaid(stream, None, 0, Urgency.PROBE)
        work = _queued(stream.work(None, time.time()), Urgency.PROBE)
        if not (paid and stream.token_ids):
            return work
        return self._paid(work, len(stream.job.prompt_ids), len(stream.token_ids))

    def _paid(self, work: Work, prompt: int, output: int) -> Work:
        earned = self._offerings[work.release].settings.prices.earnings(prompt, output)
        return replace(work, prompt_tokens=prompt, output_tokens=output, earned=earned)

    def _draw(self, stream: Stream, earned: int) -> Urgency | None:
        """Drawn only now that the job has ended, so nothing on the wire can have shown it."""
        standing = self._standing(stream.miner, stream.release)
        offering = self._offerings[stream.release]
        proven_rate, backlog = offering.settings.audit_rate, offering.backlog.jobs
        worth = offering.demand.worth(earned)
        rate = audit_rate(standing, proven_rate=proven_rate, backlog=backlog, worth=worth)
        if self._rng.random() >= rate:
            return None
        return Urgency.WATCHED if is_watched(standing) else Urgency.ROUTINE


def _queued(work: Work, urgency: Urgency | None) -> Work:
    return replace(work, urgency=urgency) if work.content.token_ids else work

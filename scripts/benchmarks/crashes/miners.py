"""Miners die in the middle of streams, and no caller may notice."""

import asyncio
import itertools
import random
from dataclasses import dataclass
from pathlib import Path

from scripts.benchmarks._stage import Answer, Gateway, Stage, kill, until
from spellproof.protocol.job import Job
from spellproof.protocol.sampling import Sampling
from spellproof.soak.scripted import ScriptedEngine
from spellproof.validator.store import schema


@dataclass
class MinerKills:
    kills: int = 0
    replies: int = 0
    failovers: int = 0
    caller_errors: int = 0
    wrong_texts: int = 0
    flagged: int = 0

    @property
    def sound(self) -> bool:
        return self.failovers > 0 and not (self.caller_errors or self.wrong_texts or self.flagged)


async def kill_miners(state: Path, kills: int, *, real: bool) -> MinerKills:
    count, callers, tokens = (2, 4, 48) if real else (4, 12, 60)
    result, rng, seeds = MinerKills(), random.Random(0), itertools.count()
    async with Stage(state, audit_rate=1) as stage:
        how = () if real else ("--scripted", "--pace=30")
        miners = {m.name: m for m in [await stage.miner(*how, proven=True) for _ in range(count)]}
        await stage.worker(scripted=not real)
        gateway = await stage.gateway()
        script = ScriptedEngine(stage.release, stage.vocabulary)

        async def call() -> None:
            while result.kills < kills:
                seed = next(seeds)
                prompt, settings = [6403, 1980, 253, 655], {"seed": seed, "max_tokens": tokens}
                answer = await stage.ask(gateway, prompt=prompt, stream=seed % 3 > 0, **settings)
                result.replies += 1
                if answer.error:
                    result.caller_errors += 1
                    continue
                ids = await _written(stage, gateway, answer, result)
                job = Job(id="", prompt_ids=prompt, sampling=Sampling(**settings))
                # A real model's tokens are not known beforehand. The audit checks those.
                right = ids is not None and (real or ids == list(script.token_ids(job)))
                result.wrong_texts += not (right and answer.text == stage.spell(ids))

        async def killer() -> None:
            while result.kills < kills:
                await asyncio.sleep(rng.uniform(1, 5) if real else rng.uniform(0.1, 0.5))
                busy = [name for name, streams in (await stage.streams(gateway)).items() if streams]
                if busy and await stage.ready_miners(gateway) >= 2:
                    await kill(victim := miners[rng.choice(busy)])
                    result.kills += 1
                    await victim.start()

        await stage.await_ready(gateway, count)
        await asyncio.gather(killer(), *(call() for _ in range(callers)))
        await until(lambda: not stage.rows(schema.audits), 1200)
        result.flagged = sum(row.kind == "suspect" for row in stage.rows(schema.events))
    return result


async def _written(
    stage: Stage, gateway: Gateway, answer: Answer, result: MinerKills
) -> list[int] | None:
    """The ids of the reply's parts, if each part begins exactly where the last one ended."""
    async with stage.client.get(f"{gateway.url}/v1/receipts/{answer.id}") as response:
        parts = [part["transcript"] for part in (await response.json())["parts"]]
    result.failovers += len(parts) - 1
    ids: list[int] = []
    for part in parts:
        if part.get("resumed_ids", []) != ids:
            return None
        ids += part["token_ids"]
    return ids if len(ids) == answer.tokens else None

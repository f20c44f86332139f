"""Miners that write transcripts for a list of jobs, and what an auditor makes of them."""

import asyncio
import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from spellproof.audit.auditor import Auditor
from spellproof.audit.decode import decode
from spellproof.audit.reference import Reference
from spellproof.audit.sequential import Suspicion
from spellproof.audit.verdict import Outcome, Verdict
from spellproof.host.checkpoint import Checkpoint
from spellproof.miner.engine import Engine
from spellproof.protocol.job import Job
from spellproof.protocol.release import Quantisation, Release
from spellproof.protocol.transcript import Transcript
from spellproof.validator.probes import ProbeMaker
from spellproof.validator.text.prompt import Prompter


def probes(checkpoint: Checkpoint, release: Release, count: int, tokens: int) -> list[Job]:
    """None of them is among a calibration's."""
    maker = ProbeMaker(Prompter.load(checkpoint, release), release, random.Random("models"))
    room = release.context_length - tokens
    made = (maker.make(short=True, context_length=room, seeded=True) for _ in range(count))
    return [Job(id="", prompt_ids=ids, sampling=replace(s, max_tokens=tokens)) for ids, s in made]


def served(engine: Engine, jobs: Sequence[Job], release: Release) -> list[Transcript]:
    async def serve(job: Job) -> Transcript:
        tokens = [token async for token in engine.generate(job)]
        evidence = b"".join(token.evidence for token in tokens)
        return Transcript.of(job, [token.id for token in tokens], evidence, release)

    async def serve_all() -> list[Transcript]:
        try:
            return await asyncio.gather(*map(serve, jobs))
        finally:
            await engine.close()

    return asyncio.run(serve_all())


def by_compressed_tensors(
    checkpoint: Checkpoint, jobs: Sequence[Job], release: Release
) -> list[Transcript]:
    """The library's own forward pass, which rounds activations with no code of the audit's."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.bfloat16).eval()
    with torch.no_grad():
        model(torch.zeros(1, 1, dtype=torch.long))  # the first pass unpacks the weights
    unrounded = Release(**release.model_dump() | {"quantisation": Quantisation()})
    return decode(Reference(model, unrounded, "bfloat16"), jobs)


@dataclass(frozen=True)
class Record:
    verdicts: list[Verdict]
    tokens_to_convict: int | None

    @classmethod
    def of(cls, auditor: Auditor, transcripts: Sequence[Transcript], *, to_strike: bool = False):
        suspicion, verdicts, tokens, strike = Suspicion(), [], 0, None
        for transcript in transcripts:
            verdicts.append(auditor.audit(transcript, probe=True))
            suspicion = suspicion.after(verdicts[-1], probe=True)
            tokens += len(transcript.token_ids)
            strike = strike or (tokens if suspicion.convicted else None)
            if strike and to_strike:
                break
        return cls(verdicts, strike)

    @property
    def passed(self) -> int:
        return sum(verdict.outcome is Outcome.PASS for verdict in self.verdicts)

    def __str__(self) -> str:
        ratios = [verdict.ratio for verdict in self.verdicts if verdict.ratio] or [math.nan]
        strike = self.tokens_to_convict
        return (
            f"{self.passed} of {len(self.verdicts)} pass, "
            f"{sum(verdict.tokens for verdict in self.verdicts)} tokens judged, "
            f"ratio {min(ratios):.2f} to {max(ratios):.2f} "
            f"(median {statistics.median(ratios):.2f}), "
            + (f"convicted after {strike} tokens" if strike else "not convicted")
        )

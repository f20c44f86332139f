"""Pools of responses and their readings, kept on disk so that no pass is ever run twice."""

import asyncio
import dataclasses
import gc
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from scripts.benchmarks.detection.traffic import Traffic
from spellproof.audit.auditor import Auditor, clear, judge
from spellproof.audit.calibration import Calibration
from spellproof.audit.examination import Examination
from spellproof.audit.readings import Readings
from spellproof.audit.screen import Glance, compare_finely
from spellproof.audit.verdict import Verdict
from spellproof.host.checkpoint import Checkpoint
from spellproof.host.files import private_folder, write_private
from spellproof.host.weights import best_device, load_model
from spellproof.miner.engine import Engine
from spellproof.miner.settings import MinerSettings
from spellproof.protocol.job import Job
from spellproof.protocol.release import Release
from spellproof.protocol.transcript import Transcript
from spellproof.soak.cheats import Rig
from spellproof.validator.text.prompt import Prompter

# Raise this when the traffic, a cheat or the readings change, so that old pools are not reused.
FORMAT = 1

_T = TypeVar("_T")


class Response(NamedTuple):
    transcript: Transcript
    first_false: int | None = None  # where the engine says that it first lied, if it says


class Scored(NamedTuple):
    transcript: Transcript
    first_false: int | None
    readings: Readings
    as_probe: Verdict
    as_caller: Verdict
    screened: Verdict | None  # the pass that the screen gives it, if any


@dataclass
class Lab:
    checkpoint: Checkpoint
    release: Release
    calibration: Calibration
    cache: Path

    @cached_property
    def auditor(self) -> Auditor:
        auditor = Auditor.load(self.checkpoint.folder, self.release, self.calibration)
        if not auditor.self_test():
            sys.exit("error: the reference fails its self-test")
        return auditor

    @cached_property
    def rig(self) -> Rig:
        rig = Rig.of(self.checkpoint, self.release, MinerSettings(slots=32, cache_gb=1.5))
        return dataclasses.replace(rig, load=self.load)

    def load(self, dtype: torch.dtype | None = None) -> PreTrainedModel:
        """In the release's own precision unless told, even where this CPU is slow at it."""
        dtype = dtype or getattr(torch, self.release.dtype)
        model = load_model(self.checkpoint.folder, dtype, best_device())
        for layer in model.modules():
            if isinstance(layer, Conv1D) and layer.weight.is_cpu:
                layer.forward = partial(_accumulating_in_float32, layer)
        return model

    @cached_property
    def _prompter(self) -> Prompter:
        return Prompter.load(self.checkpoint, self.release)

    def traffic(self, seed: str) -> Traffic:
        return Traffic(self._prompter, self.release, seed)

    def serve(
        self, build: Callable[[Rig], Engine], jobs: Sequence[Job], batch: int = 32
    ) -> list[Response]:
        """Run the jobs on a real engine, `batch` at a time."""
        first_false: dict[str, int] = {}

        def note(job: Job, index: int) -> None:
            first_false.setdefault(job.id, index)

        async def answer(engine: Engine, slots: asyncio.Semaphore, job: Job) -> Response:
            async with slots:
                tokens = [token async for token in engine.generate(job)]
            packed = b"".join(token.evidence for token in tokens)
            transcript = Transcript.of(job, [token.id for token in tokens], packed, self.release)
            return Response(transcript, first_false.get(job.id))

        async def answer_all() -> list[Response]:
            engine = build(dataclasses.replace(self.rig, on_false_token=note))
            slots = asyncio.Semaphore(batch)
            try:
                return await asyncio.gather(*(answer(engine, slots, job) for job in jobs))
            finally:
                await engine.close()

        responses = asyncio.run(answer_all())
        gc.collect()  # or the engine, its model and its cache would linger
        return responses

    def pool(
        self, name: str, make: Callable[[], Sequence[Response]], chats: int | None = None
    ) -> list[Scored]:
        """Verdicts are always judged afresh, from the readings. Responses beyond the first `chats`
        only ever serve as probes, and are spared the passes that a caller's would take."""
        started = time.process_time()
        responses = self._kept(f"{name}.responses", make)
        made = time.process_time()
        readings = self._kept(f"{name}.readings", lambda: [None] * len(responses))
        glances = self._kept(f"{name}.glances", lambda: self._glance_at(responses))
        scored, changed = [], False
        for index, (transcript, first_false) in enumerate(responses):
            record = _Record(self, transcript, readings[index])
            verdicts = [
                judge(transcript, record, self.release, self.calibration, probe=probe)
                for probe in (True, chats is not None and index >= chats)
            ]
            changed |= record.ran
            readings[index] = record.readings
            glance = glances.get(index)
            cleared = glance and clear(transcript, glance, self.release, self.calibration)
            scored.append(Scored(transcript, first_false, record.readings, *verdicts, cleared))
        if changed:
            write_private(self._path(f"{name}.readings"), pickle.dumps(readings))
            tokens = sum(len(each.transcript.token_ids) for each in scored)
            costs = f"{made - started:.0f} s to serve, {time.process_time() - made:.0f} s to audit"
            print(f"{name}: {len(scored)} responses, {tokens} tokens, {costs}", file=sys.stderr)
        return scored

    def _glance_at(self, responses: Sequence[Response]) -> dict[int, Glance]:
        transcripts = [each.transcript for each in responses] if self.calibration.screen else []
        found = compare_finely(self.auditor.reference, transcripts, [()] * len(transcripts))
        return {index: glance for index, _, glance in found}

    def _kept(self, name: str, make: Callable[[], _T]) -> _T:
        if not (path := self._path(name)).exists():
            write_private(path, pickle.dumps(make()))
        kept: _T = pickle.loads(path.read_bytes())
        return kept

    def _path(self, name: str) -> Path:
        return private_folder(self.cache / f"{FORMAT}-{self.release.id[:12]}") / name


def _accumulating_in_float32(layer: Conv1D, inputs: torch.Tensor) -> torch.Tensor:
    """GPT-2's linear layer as a GPU computes it. torch's float16 one takes a CPU minutes."""
    return (inputs.float() @ layer.weight.float() + layer.bias).to(inputs.dtype)


class _Record:
    """Stands in for an examination, and runs one only for the passes that were not kept."""

    def __init__(self, lab: Lab, transcript: Transcript, kept: Readings | None) -> None:
        self._lab, self._transcript, self._kept = lab, transcript, kept
        self.ran = False
        self.readings = kept or self._examination.readings

    @cached_property
    def _examination(self) -> Examination:
        self.ran = True
        examination = Examination(self._lab.auditor.reference, self._transcript)
        examination.readings = self._kept or examination.readings
        return examination

    def pool(self) -> None:
        if len(self.readings.floors) == 1:
            self._examination.pool()

    def add_control(self) -> None:
        if self.readings.control is None:
            self._examination.add_control()

"""The work that the engine and the audit are timed on."""

import asyncio
import gc
import random
import time
from functools import cached_property
from typing import Annotated

import torch
import typer
from tokenizers import Tokenizer

from scripts.benchmarks._peers import CACHE
from scripts.benchmarks._random_model import SHAPES, saved
from spellproof.audit.calibrate import hardware
from spellproof.audit.calibration import (
    Calibration,
    read_calibration,
    shipped_calibration,
    write_calibration,
)
from spellproof.host.checkpoint import Checkpoint
from spellproof.host.files import private_folder
from spellproof.host.weights import best_device
from spellproof.miner.settings import MinerSettings
from spellproof.miner.torch_engine import TorchEngine
from spellproof.miner.vllm.server import Server
from spellproof.protocol.job import Job
from spellproof.protocol.sampling import Sampling
from spellproof.protocol.transcript import Transcript
from spellproof.validator.commands.release import RESPONSES, make_calibration
from spellproof.validator.conversations import conversation

STREAMS, PROMPT_TOKENS, NEW_TOKENS, TEMPERATURE = 32, 48, 96, 0.8

ModelOption = Annotated[
    str,
    typer.Option(
        help=f"A name on the hub, a folder, or one that needs no download: {', '.join(SHAPES)}."
    ),
]


def free_memory() -> None:
    """A closed engine lies in a cycle, and torch keeps what a GPU frees from other processes."""
    gc.collect()
    torch.cuda.empty_cache()


class Workload:
    def __init__(self, model: str) -> None:
        self._name = model
        if shape := SHAPES.get(model):
            self._name += " (randomly initialised)"
            model = str(saved(shape, CACHE / "models" / model))
        self.checkpoint = Checkpoint.fetch(model, weights=True)
        self.release = self.checkpoint.release()
        self._vocabulary = self.checkpoint.vocabulary(self.release)
        self._tokenizer = Tokenizer.from_str(self._vocabulary.tokenizer_json)
        # Engines run on past the end of a turn, so that every reply has the same length.
        self._endless = self.release.model_copy(update={"end_of_turn_ids": ()})
        self._rng = random.Random(0)

    @property
    def title(self) -> str:
        machine = f"{hardware(best_device())}, {torch.get_num_threads()} threads"
        return f"{self._name} in {self.release.dtype} on {machine}"

    @cached_property
    def calibration(self) -> Calibration:
        """The shipped one, or else a full one, which is kept for the next run."""
        if shipped := shipped_calibration(self.release):
            return shipped
        if not (path := private_folder(CACHE / "calibrations") / self.release.id).exists():
            write_calibration(path, make_calibration(self.checkpoint, self.release, RESPONSES))
            free_memory()
        return read_calibration(path)

    def engine(self, slots: int) -> TorchEngine:
        return TorchEngine.load(self.checkpoint, self._endless, MinerSettings(slots=slots))

    def vllm(self, url: str) -> Server:
        return Server(url, self._endless, self._vocabulary)

    def jobs(self, count: int) -> list[Job]:
        """Prose to go on with. Each starts with a word of its own, so no prefix cache helps."""
        words = [at for at, word in enumerate(self._vocabulary.spellings) if word.istitle()]
        jobs = []
        for first in self._rng.sample(words, count):
            prose = conversation(self._rng, brief=True, words=PROMPT_TOKENS)[-1]["content"]
            ids = [first, *self._tokenizer.encode(f". {prose}").ids][:PROMPT_TOKENS]
            seed = self._rng.getrandbits(63)
            sampling = Sampling(max_tokens=NEW_TOKENS, temperature=TEMPERATURE, seed=seed)
            jobs.append(Job(id=str(first), prompt_ids=ids, sampling=sampling))
        return jobs

    async def run(
        self, engine: TorchEngine | Server, jobs: list[Job]
    ) -> tuple[list[Transcript], float]:
        """Streams all the jobs at once. Gives their transcripts, and the tokens a second."""

        async def collect(job: Job) -> list:
            return [token async for token in engine.generate(job)]

        began = time.perf_counter()
        replies = await asyncio.gather(*map(collect, jobs))
        rate = sum(map(len, replies)) / (time.perf_counter() - began)
        transcripts = []
        for job, tokens in zip(jobs, replies, strict=True):
            ids, rows = [each.id for each in tokens], b"".join(each.evidence for each in tokens)
            transcripts.append(Transcript.of(job, ids, rows, self.release))
        return transcripts, rate

"""The built-in engine: any decoder that transformers loads, batched continuously on one thread."""

import asyncio
import ctypes
import logging
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from spellproof.host.checkpoint import Checkpoint
from spellproof.host.weights import best_device, load_model
from spellproof.miner.engine import CANARY, EngineError, OnChange
from spellproof.miner.runtime import fused, graphs, packed, projection
from spellproof.miner.runtime.attest import attest
from spellproof.miner.runtime.paged import PagedRunner
from spellproof.miner.runtime.runner import Runner, Sequence
from spellproof.miner.runtime.scheduler import Outcome, Scheduler
from spellproof.miner.runtime.stock import StockRunner
from spellproof.miner.settings import MinerSettings
from spellproof.protocol.draw import Row, Rule
from spellproof.protocol.grammar import Cursor, Grammars, barred
from spellproof.protocol.job import Job, Token
from spellproof.protocol.messages import Grant
from spellproof.protocol.release import Release
from spellproof.protocol.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# Prompt tokens in one step: enough to keep the matrix units busy, and no more, since every stream
# that is decoding waits for them.
PREFILL_TOKENS = {"cpu": 256, "cuda": 2048}

# After a failure, the engine is broken for good if it cannot make one token in so many tries. A GPU
# that ran out of memory recovers, and one whose context is lost does not.
CANARY_TRIES = 3
CANARY_PAUSE_SECONDS = 0.5


class TorchEngine:
    """Takes `model` over: it may be rewired, and later changes to its weights may go unseen."""

    def __init__(
        self,
        model: PreTrainedModel,
        release: Release,
        vocabulary: Vocabulary,
        *,
        slots: int = 16,
        context_length: int | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        wanted = min(context_length or release.context_length, release.context_length)
        with torch.no_grad():
            self.runner = _runner_for(model, slots, wanted, cache_bytes)
        _dismiss_helper_threads()
        self.capacity = Grant(slots, self.runner.context_length)
        if self.capacity.context_length < wanted:
            log.warning("offering a context of %d, not %d", self.capacity.context_length, wanted)
        self._release = release
        self._spellings = vocabulary.spellings
        self._grammars = Grammars(vocabulary.tokenizer_json, release)
        self._scheduler = Scheduler(
            self.runner,
            self._sample,
            slots=slots,
            prefill=PREFILL_TOKENS[model.device.type],
        )
        self._worker = ThreadPoolExecutor(1, "engine")
        self._outcomes: dict[Sequence, asyncio.Queue[Outcome]] = {}
        self._stepping: asyncio.Task[None] | None = None
        self._failed = asyncio.Event()

    @classmethod
    def load(cls, checkpoint: Checkpoint, release: Release, settings: MinerSettings) -> Self:
        model = load_for_serving(checkpoint, release)
        return cls.configured(model, release, checkpoint.vocabulary(release), settings)

    @classmethod
    def configured(
        cls,
        model: PreTrainedModel,
        release: Release,
        vocabulary: Vocabulary,
        settings: MinerSettings,
    ) -> Self:
        if settings.threads:
            torch.set_num_threads(settings.threads)
        return cls(
            model,
            release,
            vocabulary,
            slots=settings.slots,
            context_length=settings.context_length,
            cache_bytes=max(1, int(settings.cache_gb * 1e9)) if settings.cache_gb else None,
        )

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        if job.span > self.capacity.context_length:  # it could never fit in the cache
            raise EngineError(f"the job needs more than {self.capacity.context_length} tokens")
        cursor = await asyncio.to_thread(self._cursor, job) if job.sampling.grammar else None
        sequence = Sequence(job, job.stop_ids(self._release), cursor)
        outcomes = self._outcomes[sequence] = asyncio.Queue()
        self._scheduler.waiting.append(sequence)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_until_idle())
        try:
            final = False
            while not final:
                _, result, final = await outcomes.get()
                if isinstance(result, EngineError):
                    self._failed.set()
                    raise result
                yield result
        finally:
            sequence.cancelled = True
            del self._outcomes[sequence]

    async def watch(self, on_change: OnChange) -> None:
        failures = 0
        while await self._failed.wait():
            self._failed.clear()
            try:
                async for _ in self.generate(CANARY):
                    failures = 0
            except EngineError as error:
                if (failures := failures + 1) == CANARY_TRIES:
                    raise EngineError(f"the model can no longer make a token: {error}") from None
                await asyncio.sleep(CANARY_PAUSE_SECONDS)

    async def close(self) -> None:
        self._fail_all("the engine was closed")
        if self._stepping and not self._stepping.done():
            await self._stepping
        self._worker.shutdown()

    def choose(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        """Each sequence's next token [rows], from `logits` [rows, vocab]."""
        rows = [
            Row(each.job.sampling, each.ids, len(each.job.prompt_ids), len(each.ids))
            for each in sequences
        ]
        return Rule(rows, logits).draw(logits)

    def _cursor(self, job: Job) -> Cursor:
        try:
            return self._grammars.cursor(job.sampling.grammar, job.resumed_ids, strict=False)
        except ValueError as error:
            raise EngineError(f"this release can follow no grammar: {error}") from None

    def _sample(self, logits: Tensor, sequences: list[Sequence]) -> list[Token]:
        logits = logits.float()
        if masks := {row: each.cursor.mask for row, each in enumerate(sequences) if each.cursor}:
            bars = torch.from_numpy(barred([*masks.values()], logits.shape[1])).to(logits.device)
            logits[[*masks]] = logits[[*masks]].masked_fill_(bars, -torch.inf)
        return attest(logits, self.choose(logits, sequences), self._spellings)

    async def _step_until_idle(self) -> None:
        loop, scheduler = asyncio.get_running_loop(), self._scheduler
        step = torch.inference_mode()(scheduler.step)
        try:
            while scheduler.waiting or scheduler.running:
                for outcome in await loop.run_in_executor(self._worker, step):
                    if outcomes := self._outcomes.get(outcome.sequence):
                        outcomes.put_nowait(outcome)
        except Exception:  # no stream may be left waiting for ever
            log.exception("the scheduler failed")
            self._fail_all("the engine's scheduler failed")

    def _fail_all(self, reason: str) -> None:
        for sequence, outcomes in self._outcomes.items():
            sequence.cancelled = True
            outcomes.put_nowait(Outcome(sequence, EngineError(reason), True))


def load_for_serving(checkpoint: Checkpoint, release: Release) -> PreTrainedModel:
    """The release's weights, computed in its precision where that is fast, or else in float32."""
    device, dtype = best_device(), getattr(torch, release.dtype)
    model = load_model(checkpoint.folder, dtype, device)
    if device.type == "cuda":
        fast = dtype != torch.bfloat16 or torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = dtype == torch.bfloat16 and projection.has_fast_bfloat16()
    return model if fast else model.float()


def _dismiss_helper_threads() -> None:
    """OpenMP keeps helpers for each thread that has used torch. With the loading thread's beside
    the engine's it has more threads than cores, and so puts them to sleep after every operation."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(1)  # omp_pause_soft: they come back if they are needed


def _runner_for(
    model: PreTrainedModel, slots: int, context_length: int, cache_bytes: int | None
) -> Runner:
    kind = model.config.model_type
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length all positions rotate differently, earlier ones too. An audit's one pass
        # would then disagree with any honest decoding.
        context_length = min(context_length, rope["original_max_position_embeddings"])
    if kind not in fused.MODEL_TYPES | packed.MODEL_TYPES:
        log.info("%s models run one sequence at a time, without batching", kind)
        return StockRunner(model, context_length)
    is_fused = kind in fused.MODEL_TYPES
    decoder = fused.FusedDecoder(model) if is_fused else packed.PackedDecoder(model)
    # A stock forward pass may wait for the device, as these rotations do, and no graph can.
    is_static = is_fused and rope.get("rope_type") not in ("dynamic", "longrope")
    record = graphs.recorder(model.device) if is_static else None
    return PagedRunner(
        decoder,
        next(model.parameters()),
        slots=slots,
        context_length=context_length,
        cache_bytes=cache_bytes,
        graphs=graphs.Graphs(decoder, model.device, record) if record else None,
    )

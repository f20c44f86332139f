"""The reference: the stock transformers model, which shares no forward code with any engine.

Each pass takes `ids` and yields the logits after the last `rows` of them, in blocks of
[rows, vocab] float32, so that no transcript is long enough to exhaust memory.
"""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from secrets import randbits
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, PreTrainedModel

from spellproof.audit.attention import WHOLE_MATRIX_IDS, attending, is_replaceable
from spellproof.audit.body import Body, layer_norms, widened
from spellproof.audit.precision import Precisions
from spellproof.audit.products import Cast
from spellproof.audit.rounding import Fp8Cache, InputRounding
from spellproof.audit.routing import Rerouting
from spellproof.host.footprint import holds_experts
from spellproof.host.weights import load_spread
from spellproof.protocol.faults import SetupError
from spellproof.protocol.release import Precision, Release

# The most logits that are held at once: 64 MiB, or 341 positions of a 49,152-token vocabulary.
BLOCK_LOGITS = 2**24

# The control reads this many ids at a time, which bounds its attention matrix, and then takes the
# reply in this many steps.
_CONTROL_CHUNK = 256
_CONTROL_STEPS = 4

# What a model calls its cache depends on its family, and on the version of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Passage(NamedTuple):
    ids: Sequence[int]
    rows: int


class FinePass(NamedTuple):
    logits: Iterator[Tensor]
    norms: Tensor  # [rows, layers + 1]: of each layer's output, and of the head's input


class Reference:
    """Not safe to share between threads."""

    def __init__(self, model: PreTrainedModel, release: Release, floor_dtype: Precision) -> None:
        self.model = model
        self.release = release
        self.floor_dtype = floor_dtype
        self.has_experts = any(map(holds_experts, model.modules()))
        self._rounded: torch.dtype = getattr(torch, floor_dtype)
        self._precisions = Precisions(model)
        self._inputs = InputRounding(model, release.quantisation.activations)
        # The floor has the coarser kind, and the control the other.
        self._fp8_cache = Fp8Cache.TRUNCATING if release.quantisation.kv_cache else None
        if self._fp8_cache and not is_replaceable(model):
            kind = model.config.model_type
            raise SetupError(f"the reference cannot round the KV cache of {kind} models")
        self._block = max(1, BLOCK_LOGITS // release.vocab_size)
        takes = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in takes), _CACHE_NAMES[0])

    @classmethod
    def load(cls, folder: Path, release: Release, floor_dtype: Precision) -> Self:
        model = load_spread(folder, getattr(torch, release.dtype), release.context_length)
        return cls(model, release, floor_dtype)

    @property
    def kept_bytes(self) -> int:
        """Of the cast copies that a small model keeps beside its weights."""
        return self._precisions.kept_bytes

    def exact(self, ids: Sequence[int], rows: int) -> Iterator[Tensor]:
        return self._prefill(ids, rows, torch.float32)

    def rounded(
        self, ids: Sequence[int], rows: int, *, dither: bool = False, alter: Cast | None = None
    ) -> Iterator[Tensor]:
        """A pass in the floor's precision, with whatever else the release lets a miner round. With
        `dither` it rounds in a way of its own, which nobody can predict."""
        return self._prefill(ids, rows, self._rounded, alter, dither=dither)

    def fine(self, passages: Sequence[Passage]) -> list[FinePass]:
        """One batched pass that costs what a rounded one does, and errs under half as much. Only
        its matrix products are rounded, and not those of the highest logits."""

        @contextlib.contextmanager
        def finely() -> Iterator[None]:
            long = len(ids[0]) > WHOLE_MATRIX_IDS
            with (
                self._precisions.running_in(self._rounded, wide_sums=True),
                attending(self.model, fp8=None, in_blocks=long),
                widened(self.model),
            ):
                yield

        # No token attends to a later one, so padding on the right needs no mask.
        ids = pad_sequence([self._tensor(each.ids)[0] for each in passages], batch_first=True)
        with layer_norms(self.model) as norms:
            body = Body(self.model, ids, finely)
        table = torch.stack([*norms, body.hidden.float().norm(dim=-1)], -1)
        places = [(at, slice(len(ids) - rows, len(ids))) for at, (ids, rows) in enumerate(passages)]
        return [FinePass(body.logits(body.hidden[at], self._block), table[at]) for at in places]

    def rerouted(self, ids: Sequence[int], rows: int) -> Iterator[Tensor]:
        """A rounded pass in which every close choice of expert goes the other way."""
        routing = Rerouting()
        for dtype in (torch.float32, self._rounded):
            next(self._prefill(ids, 1, dtype, routing=routing))
        return self._prefill(ids, rows, self._rounded, routing=routing)

    def control(self, ids: Sequence[int], rows: int) -> Iterator[Tensor]:
        """An honest decode of the same tokens with other arithmetic: unfused attention, which
        rounds its scores, and a KV cache that is filled in steps."""
        first = len(ids) - rows
        step = min(self._block, _CONTROL_CHUNK, -(-rows // _CONTROL_STEPS))
        starts = [*range(0, first, _CONTROL_CHUNK), *range(first, len(ids), step)]
        cache = None
        for start, end in zip(starts, [*starts[1:], len(ids)], strict=True):
            keep = end - start if start >= first else 1
            with self._other_attention():
                logits, cache = self.step(self._tensor(ids[start:end]), cache, keep)
            if start >= first:
                yield logits[0]

    def step(self, ids: Tensor, cache: Any, keep: int, **inputs: Tensor) -> tuple[Tensor, Any]:
        """One step of an honest engine: the last logits [batch, keep, vocab], and the cache."""
        state = {} if cache is None else {self._cache_name: cache}
        with self._running_in(self._rounded):
            output = self.model(ids, use_cache=True, logits_to_keep=keep, **state, **inputs)
        cache = next(value for value in output.values() if isinstance(value, Cache))
        return output.logits[:, -keep:].float(), cache

    def _prefill(
        self,
        ids: Sequence[int],
        rows: int,
        dtype: torch.dtype,
        alter: Cast | None = None,
        *,
        dither: bool = False,
        routing: Rerouting | None = None,
    ) -> Iterator[Tensor]:
        running = partial(self._running_in, dtype, alter, in_blocks=len(ids) > WHOLE_MATRIX_IDS)
        with contextlib.ExitStack() as stack:
            if routing:
                stack.enter_context(routing)
            if dither:
                embedding = self.model.get_input_embeddings()
                stack.enter_context(embedding.register_forward_hook(_dither))
            body = Body(self.model, self._tensor(ids), running)
        yield from body.logits(body.hidden[0, -rows:], self._block)

    @contextlib.contextmanager
    def _running_in(
        self, dtype: torch.dtype, alter: Cast | None = None, *, in_blocks: bool = False
    ) -> Iterator[None]:
        rounds = dtype == self._rounded
        with (
            self._precisions.running_in(dtype, alter),
            self._inputs.applied() if rounds else contextlib.nullcontext(),
            attending(self.model, fp8=self._fp8_cache if rounds else None, in_blocks=in_blocks),
        ):
            yield

    @contextlib.contextmanager
    def _other_attention(self) -> Iterator[None]:
        before, fp8_cache = self.model.config._attn_implementation, self._fp8_cache
        self.model.set_attn_implementation("eager")
        self._fp8_cache = fp8_cache and Fp8Cache.NEAREST
        try:
            yield
        finally:
            self.model.set_attn_implementation(before)
            self._fp8_cache = fp8_cache

    def _tensor(self, ids: Sequence[int]) -> Tensor:
        return torch.tensor([ids], device=self.model.device)


def _dither(_module: nn.Module, _inputs: Any, embedded: Tensor) -> Tensor:
    """Moves about a quarter of the features by one unit in the last place, after which every
    rounding falls differently. Equal tokens move alike, because an engine's errors on a repeated
    token are alike too, and add up."""
    secret = torch.Generator().manual_seed(randbits(63))
    nudge = torch.rand(embedded.shape[-1], generator=secret).to(embedded.device) - 0.5
    return (embedded.float() * (1 + nudge * torch.finfo(embedded.dtype).eps)).to(embedded.dtype)

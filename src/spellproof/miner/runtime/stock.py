"""The runner for every other model: its own forward pass and cache, one sequence at a time."""

import inspect
import logging
import sys
from typing import Any

import torch
from torch import Tensor

from spellproof.miner.runtime.runner import Chunk, Sequence

log = logging.getLogger(__name__)

# What transformers' architectures call their memory, as an output and as an argument.
_STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")

# Ends of the chunks in which the start-up trial feeds its sequences: with prompts split, and whole.
_SPLIT_TRIAL = (5, 9, 13, 14, 15)
_WHOLE_TRIAL = (11, 12, 13, 14, 15)
# Error in the logits, as a share of their spread, beyond which state was lost. 16-bit rounding
# comes to a few hundredths, and float32's to less than a hundred-thousandth.
_TRIAL_ERROR = {2: 0.1, 4: 0.001}


class StockRunner:
    """Some architectures misread a cache that is continued by several tokens, or keep their state
    in the model. A trial at start-up finds the fastest way that gives the logits of one pass."""

    room = sys.maxsize  # memory is bounded by the slots and the context length

    def __init__(self, model: Any, context_length: int) -> None:
        self.context_length = context_length
        self._model = model
        self._arguments = inspect.signature(model.forward).parameters
        self._states: dict[Sequence, dict[str, object]] = {}
        self.takes_chunks = self._matches_one_pass(_SPLIT_TRIAL)
        self.remembers = self.takes_chunks or self._matches_one_pass(_WHOLE_TRIAL)
        if not self.remembers:
            log.warning("this model's cache is unusable, so every token reruns its whole context")

    def reuse(self, sequence: Sequence) -> None:
        pass

    def forward(self, chunks: list[Chunk]) -> Tensor:
        rows = []
        for sequence, start, end in chunks:
            if self.remembers:
                state = self._states.setdefault(sequence, {})
                rows.append(self._continue(state, sequence.ids[start:end], start))
            else:
                rows.append(self._call(sequence.ids[:end], use_cache=False).logits[0, -1])
            sequence.cached = end
        return torch.stack(rows)

    def release(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)

    def _continue(self, state: dict[str, object], ids: list[int], start: int) -> Tensor:
        arguments = dict(state)
        if "position_ids" in self._arguments:  # not every model counts on from its cache
            positions = torch.arange(start, start + len(ids), device=self._model.device)
            arguments["position_ids"] = positions[None]
        output = self._call(ids, use_cache=True, **arguments)
        if name := next((name for name in _STATE_NAMES if name in output), None):
            state[name] = output[name]
        logits: Tensor = output.logits[0, -1]
        return logits

    def _call(self, ids: list[int], **arguments: object) -> Any:
        if "logits_to_keep" in self._arguments:
            arguments["logits_to_keep"] = 1
        return self._model(input_ids=torch.tensor([ids], device=self._model.device), **arguments)

    def _matches_one_pass(self, ends: tuple[int, ...]) -> bool:
        vocab_size = self._model.get_input_embeddings().weight.shape[0]
        texts = [[(step * at + 11) % vocab_size for at in range(ends[-1])] for step in (7, 13)]
        states: list[dict[str, object]] = [{}, {}]
        errors = []
        for start, end in zip((0, *ends), ends, strict=False):
            for text, state in zip(texts, states, strict=True):
                try:
                    logits = self._continue(state, text[start:end], start).float()
                except Exception:  # noqa: BLE001 (an architecture may raise anything)
                    return False
                if start:
                    expected = self._call(text[:end], use_cache=False).logits[0, -1].float()
                    errors.append((logits - expected).std() / expected.std())
                if not state:
                    return False
        # The median, since one expert chosen differently can move one position a long way.
        return bool(torch.stack(errors).quantile(0.5) < _TRIAL_ERROR[self._model.dtype.itemsize])

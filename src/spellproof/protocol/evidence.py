"""The raw logprobs that a miner reports with each token, packed so a gateway need not read them."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

# The most that stock vLLM returns, and that OpenAI's API lets a caller ask for.
TOP = 20
# vLLM's least logprob, which stands for a token that a grammar bars.
BARRED = -9999.0

ROW = np.dtype([("logprob", "<f4"), ("top_ids", "<u4", TOP), ("top_logprobs", "<f4", TOP)])
ROW_BYTES = ROW.itemsize
_OPAQUE_ROW = np.dtype((np.void, ROW_BYTES))


def pack(
    logprobs: Sequence[float] | NDArray[np.float32],  # [tokens]
    top_ids: Sequence[Sequence[int]] | NDArray[np.int64],  # [tokens, TOP]
    top_logprobs: Sequence[Sequence[float]] | NDArray[np.float32],  # [tokens, TOP]
) -> bytes:
    rows = np.empty(len(logprobs), ROW)
    if len(rows):
        rows["logprob"], rows["top_ids"], rows["top_logprobs"] = logprobs, top_ids, top_logprobs
    return rows.tobytes()


def unpack(evidence: bytes) -> NDArray[np.void]:
    """One record per token, with the fields of `ROW`."""
    return np.frombuffer(evidence, ROW)


def rows_of(evidence: bytes) -> list[bytes]:
    rows: list[bytes] = np.frombuffer(evidence, _OPAQUE_ROW).tolist()
    return rows


def is_well_formed(evidence: bytes, vocab_size: int) -> bool:
    """Whether every number is finite and every id exists. Whether they are true is the audit's
    question."""
    if len(evidence) % ROW_BYTES:
        return False
    masks, limits = _bounds(vocab_size)
    return not (np.frombuffer(evidence, "<u4").reshape(-1, len(masks)) & masks > limits).any()


@cache
def _bounds(vocab_size: int) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """For each word of a row: the bits that count, which are all but a sign, and their most."""
    largest = float(np.finfo(np.float32).max)
    limits = np.frombuffer(pack([largest], [[vocab_size - 1] * TOP], [[largest] * TOP]), "<u4")
    return np.where(limits < vocab_size, 2**32 - 1, 2**31 - 1).astype(np.uint32), limits

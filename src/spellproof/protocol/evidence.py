"""The raw logprobs that a miner reports with each token, packed so a gateway need not read them."""

from collections.abc import Sequence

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
    rows = unpack(evidence)
    return bool(
        np.isfinite(rows["logprob"]).all()
        and np.isfinite(rows["top_logprobs"]).all()
        and (rows["top_ids"] < vocab_size).all()
    )

"""The evidence that goes with a step's tokens."""

import numpy as np
import torch
from torch import Tensor

from spellproof.host.ranking import highest
from spellproof.protocol import evidence
from spellproof.protocol.job import Token


def attest(logits: Tensor, drawn: Tensor, spellings: list[bytes]) -> list[Token]:
    """The tokens `drawn` [rows] from `logits` [rows, vocab], each with its raw logprobs."""
    logprobs = logits.log_softmax(-1)
    top_logprobs, top_ids = highest(logprobs, evidence.TOP)
    stated = torch.cat([logprobs.gather(-1, drawn[:, None]), top_logprobs], 1)
    stated.clamp_(min=evidence.BARRED)
    # As bits in one tensor, since this is the step's only wait for the device.
    both = torch.stack([torch.cat([drawn[:, None], top_ids], 1).int(), stated.view(torch.int32)])
    ids, bits = both.cpu().numpy()
    values = bits.view(np.float32)
    rows = evidence.pack(values[:, 0], ids[:, 1:], values[:, 1:])
    return [
        Token(token_id, spellings[token_id], row)
        for token_id, row in zip(ids[:, 0].tolist(), evidence.rows_of(rows), strict=True)
    ]

"""The evidence that goes with a step's tokens."""

from torch import Tensor

from spellproof.protocol import evidence
from spellproof.protocol.job import Token


def attest(logits: Tensor, drawn: Tensor, spellings: list[bytes]) -> list[Token]:
    """The tokens `drawn` [rows] from `logits` [rows, vocab], each with its raw logprobs."""
    logprobs = logits.log_softmax(-1)
    top_logprobs, top_ids = logprobs.topk(evidence.TOP)
    chosen = logprobs.gather(-1, drawn[:, None])[:, 0]
    for column in (chosen, top_logprobs):
        column.clamp_(min=evidence.BARRED)
    rows = evidence.pack(*(column.cpu().numpy() for column in (chosen, top_ids, top_logprobs)))
    width = evidence.ROW_BYTES
    return [
        Token(token_id, spellings[token_id], rows[index * width : (index + 1) * width])
        for index, token_id in enumerate(drawn.tolist())
    ]

"""An honest engine at its plainest: the stock model, a padded batch and its KV cache.

Calibration measures the noise of this.
"""

from collections.abc import Sequence

import torch

from spellproof.audit.reference import Reference
from spellproof.protocol import evidence
from spellproof.protocol.draw import draw
from spellproof.protocol.job import Job
from spellproof.protocol.transcript import Transcript, finish_of


def decode(reference: Reference, jobs: Sequence[Job]) -> list[Transcript]:
    """The transcripts of `jobs`, run as one batch."""
    model, release = reference.model, reference.release
    contexts = [[*job.prompt_ids, *job.resumed_ids] for job in jobs]
    width = max(map(len, contexts))
    inputs = torch.tensor([[0] * (width - len(ids)) + ids for ids in contexts], device=model.device)
    lengths = torch.tensor([len(ids) for ids in contexts], device=model.device)
    mask = (torch.arange(width, device=model.device) >= width - lengths[:, None]).long()
    tokens: list[list[int]] = [[] for _ in jobs]
    packed = [bytearray() for _ in jobs]
    running, cache = list(range(len(jobs))), None
    while running:
        positions = (mask.cumsum(1) - 1).clamp_(min=0)[:, -inputs.shape[1] :]
        logits, cache = reference.step(
            inputs, cache, 1, attention_mask=mask, position_ids=positions
        )
        logits = logits[:, 0]
        logprobs = logits.log_softmax(1).cpu()
        top = logprobs.topk(evidence.TOP)
        for row, index in enumerate(running):
            job, ids = jobs[index], contexts[index] + tokens[index]
            token = int(draw(logits[row : row + 1], job.sampling, ids, len(job.prompt_ids)))
            tokens[index].append(token)
            packed[index] += evidence.pack(
                [float(logprobs[row, token])],
                top.indices[row : row + 1].numpy(),
                top.values[row : row + 1].numpy(),
            )
        rows = [
            row
            for row, index in enumerate(running)
            if finish_of(jobs[index], tokens[index], release) is None
        ]
        if 0 < len(rows) < len(running):
            cache.reorder_cache(torch.tensor(rows, device=model.device))
        running = [running[row] for row in rows]
        inputs = inputs.new_tensor([tokens[index][-1:] for index in running])
        mask = torch.nn.functional.pad(mask[rows], (0, 1), value=1)
    return [
        Transcript.of(job, ids, bytes(rows_), release)
        for job, ids, rows_ in zip(jobs, tokens, packed, strict=True)
    ]

"""Transcripts as a miner could make them up, from logits of its choice."""

import torch
from msgspec.structs import replace

from spellproof.protocol.evidence import TOP


def ids_of(transcript):
    return [*transcript.prompt_ids, *transcript.resumed_ids, *transcript.token_ids[:-1]]


def logits_of(run, transcript, **options):
    """[tokens, vocab], from a pass of the reference."""
    return torch.cat(list(run(ids_of(transcript), len(transcript.token_ids), **options))).cpu()


def reporting(transcript, logits, top_ids=None):
    """The same tokens, with the evidence of `logits`."""
    logprobs = logits.log_softmax(-1)
    top_ids = logprobs.topk(TOP).indices if top_ids is None else top_ids
    return replace(
        transcript,
        token_logprobs=logprobs[range(len(logits)), transcript.token_ids].tolist(),
        top_ids=top_ids.tolist(),
        top_logprobs=logprobs.gather(1, top_ids).tolist(),
    )


def first(transcript, count):
    """As if the caller had cancelled after `count` tokens."""
    rows = ("token_ids", "token_logprobs", "top_ids", "top_logprobs")
    cut = {name: getattr(transcript, name)[:count] for name in rows}
    return replace(transcript, finish_reason=None, **cut)

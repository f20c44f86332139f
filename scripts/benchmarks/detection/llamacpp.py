"""Responses from a real llama.cpp server, which the operator runs on a Q8_0 copy of the model."""

import json
from urllib.request import Request, urlopen

from msgspec.structs import replace

from scripts.benchmarks.detection.cheats import POOL_CHATS, POOL_PROBES, Cheater, chat
from scripts.benchmarks.detection.pools import Lab, Response
from scripts.benchmarks.detection.traffic import Kind, Traffic
from spellproof.protocol.evidence import TOP
from spellproof.protocol.sampling import Sampling
from spellproof.protocol.transcript import Transcript

NAME = "llamacpp-q8"


def llamacpp_cheater(lab: Lab, url: str) -> Cheater:
    traffic = lab.traffic(NAME)
    kinds = [chat] * POOL_CHATS + [Traffic.probe] * POOL_PROBES
    responses = (_respond(url, traffic, kind) for kind in kinds)
    return Cheater.of(lab.pool(NAME, lambda: list(responses), POOL_CHATS))


def _respond(url: str, traffic: Traffic, kind: Kind) -> Response:
    """Greedy, since llama.cpp draws by another rule and would be caught for that alone."""
    while True:
        job = kind(traffic)
        job = replace(job, sampling=Sampling(max_tokens=job.sampling.max_tokens, temperature=0))
        body = {
            "prompt": job.prompt_ids,
            "n_predict": job.sampling.max_tokens,
            "temperature": 0,
            "samplers": ["temperature"],
            "n_probs": TOP,
            "return_tokens": True,
            "cache_prompt": False,
        }
        headers = {"Content-Type": "application/json"}
        with urlopen(Request(f"{url}/completion", json.dumps(body).encode(), headers)) as reply:
            answer = json.load(reply)
        rows = answer["completion_probabilities"]
        # It leaves out the logprobs of a token that ends inside a character; such replies go.
        if [row["id"] for row in rows] == answer["tokens"]:
            transcript = Transcript(
                prompt_ids=job.prompt_ids,
                sampling=job.sampling,
                token_ids=answer["tokens"],
                top_ids=[[top["id"] for top in row["top_logprobs"]] for row in rows],
                top_logprobs=[[top["logprob"] for top in row["top_logprobs"]] for row in rows],
            )
            return Response(transcript, first_false=0)

"""scripts/bench audit"""

import statistics
import time
from contextlib import ExitStack
from functools import partial
from typing import Annotated, NamedTuple

import torch
import typer
import uvloop

from scripts.benchmarks import _vllm
from scripts.benchmarks._workload import NEW_TOKENS, STREAMS, ModelOption, Workload, free_memory
from scripts.benchmarks.audit.scorers import Scorer, auditing, prefilling, score_with_vllm
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.miner.torch_engine import TorchEngine
from spellproof.miner.vllm.server import Server
from spellproof.protocol.transcript import Transcript
from spellproof.validator.policy.scrutiny import DEFAULT_AUDIT_RATE

VLLM, PREFILL = "vLLM prompt_logprobs", "continuous, prefill only"


class Figures(NamedTuple):
    rate: float  # completion tokens a second
    in_full: float  # the share of transcripts that took more than one pass


async def serve(
    workload: Workload, engine: TorchEngine | Server, streams: int, wanted: int = 0
) -> tuple[list[Transcript], dict[int, float]]:
    """So many honest transcripts, and the tokens a second with one stream and with `streams`."""
    transcripts, rates, ends = [], {}, set(workload.release.end_of_turn_ids)
    for count in (1, streams):
        rounds = []
        while len(rounds) < 3 or (count == streams and len(transcripts) < wanted):
            made, rate = await workload.run(engine, workload.jobs(count))
            transcripts += [each for each in made if ends.isdisjoint(each.token_ids)]
            rounds.append(rate)
        rates[count] = statistics.median(rounds)
    await engine.close()
    return transcripts[:wanted], rates


def measure(scorers: dict[str, Scorer], batches: list[list[Transcript]]) -> dict[str, Figures]:
    """Over all the batches but the first, which warms up. A median would leave out the rare further
    passes. The scorers take turns, to meet one machine."""
    seconds, in_full = dict.fromkeys(scorers, 0.0), dict.fromkeys(scorers, 0)
    for number, transcripts in enumerate(batches):
        for name, scorer in scorers.items():
            began = time.perf_counter()
            count = scorer(transcripts)
            if number:
                seconds[name] += time.perf_counter() - began
                in_full[name] += count
            time.sleep(_vllm.SETTLE_SECONDS if name == VLLM else 0)
    total = sum(map(len, batches[1:]))
    return {
        name: Figures(NEW_TOKENS * total / seconds[name], in_full[name] / total) for name in scorers
    }


def main(
    vllm: _vllm.Option = "",
    streams: Annotated[int, typer.Option(min=1, help="Transcripts in a round.")] = STREAMS,
    rounds: Annotated[int, typer.Option(min=1, help="Each has new transcripts.")] = 5,
    model: ModelOption = DEFAULT_MODEL,
) -> None:
    """Audits honest replies of 96 tokens to prompts of 48, and has vLLM score the same. Without
    vLLM, the peer is transformers' continuous batching."""
    workload, cores = Workload(model), torch.get_num_threads()
    print(workload.title)
    with ExitStack() as stack:
        url = stack.enter_context(_vllm.serving(vllm, workload))
        wanted = streams * (rounds + 1)
        transcripts, served = uvloop.run(serve(workload, workload.engine(streams), streams, wanted))
        free_memory()
        engines, scorers = {"built-in": served}, {}
        for workers in (1, 2) if cores > 1 and not torch.cuda.is_available() else (1,):
            name = f"audit, {workers} worker{'s' * (workers > 1)}"
            scorers[name] = stack.enter_context(auditing(workload, workers, cores // workers))
        audits = [*scorers]
        scorers["audit, no screen"] = stack.enter_context(
            auditing(workload, 1, cores, screening=False)
        )
        if url:
            engines["vLLM"] = uvloop.run(serve(workload, workload.vllm(url), streams))[1]
            scorers[VLLM] = partial(score_with_vllm, url)
        else:
            scorers[PREFILL] = stack.enter_context(prefilling(workload, streams))
        batches = [transcripts[at : at + streams] for at in range(0, wanted, streams)]
        figures = measure(scorers, batches)

    print(f"{'':<26}{'tokens/s':>10}{'in full':>10}{'× peer':>10}")
    peer = figures[VLLM if url else PREFILL]
    for name, (rate, in_full) in figures.items():
        print(f"{name:<26}{rate:>10,.0f}{in_full:>10.0%}{rate / peer.rate:>10.2f}")
    print(f"\nThe time to audit {DEFAULT_AUDIT_RATE:.0%} of the jobs, over the time to serve all:")
    print(f"{'engine':<12}{'streams':>10}{'tokens/s':>10}", *(f"{name:>18}" for name in audits))
    for engine, served in engines.items():
        for count, rate in served.items():
            shares = (f"{DEFAULT_AUDIT_RATE * rate / figures[name].rate:>18.1%}" for name in audits)
            print(f"{engine:<12}{count:>10}{rate:>10,.0f}", *shares)


if __name__ == "__main__":
    typer.run(main)

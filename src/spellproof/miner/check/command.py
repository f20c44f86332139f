"""`check`: the shell around the trials."""

import asyncio
import os
import textwrap

import torch
from msgspec.structs import replace

from spellproof.audit.trial_jobs import TEXTS, plain_tokenizer
from spellproof.host.logs import printable, start_logging
from spellproof.miner.check.diagnosis import compare_tokens, diagnose
from spellproof.miner.check.masks import with_masks
from spellproof.miner.check.rehearsal import QUICK_PROMPT, Generate, Result, rehearse
from spellproof.miner.check.standard import Standard
from spellproof.miner.engine import EngineError
from spellproof.miner.fitness import Fitness, Stage
from spellproof.miner.model import find_model
from spellproof.miner.settings import MinerSettings
from spellproof.miner.torch_engine import TorchEngine
from spellproof.miner.vllm.server import Rejection, Server


def check_engines(settings: MinerSettings, *, quick: bool) -> list[Fitness]:
    """The fitness of each server, or of the built-in engine if there is none."""
    if settings.engine_url:  # vLLM holds the cards, so anything that is run here takes the CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    standard = _standard(settings, weights=not settings.engine_url)
    longest = settings.longest_job(standard.release)
    longest = min(longest, QUICK_PROMPT) if quick else longest
    if not settings.engine_url:
        return [asyncio.run(_check_built_in(standard, settings, longest))]
    return [asyncio.run(check_server(url, standard, longest)) for url in settings.engine_urls]


async def check_server(url: str, standard: Standard, longest: int) -> Fitness:
    release = standard.release
    server = Server(url, release, standard.checkpoint.vocabulary(release))
    try:
        longest = min(longest, (await server.model()).max_model_len)
        tokens = await _compare_tokens(server, standard)
        try:
            results = await _rehearse(server.generate, standard, longest)
        except EngineError as error:
            if tokens.agrees:
                raise
            raise EngineError(f"{error}. It has another tokenizer: {tokens.detail}") from None
        allowed = release.quantisation.kv_cache
        fitness = diagnose(tokens, results, await server.cache_dtype(), allowed)
        return replace(await with_masks(fitness, server.generate, standard), engine=url)
    except EngineError as error:
        return Fitness(engine=url, passes=False, summary=f"would fail: {error}")
    finally:
        await server.close()


def render_fitness(fitness: Fitness) -> str:
    lines = [f"Engine {printable(fitness.engine)}"]
    for stage in fitness.stages:
        head = f"  {stage.name:<9} {'agree' if stage.agrees else 'DIFFER':<7}"
        lines += _wrap(head, stage.detail)
        lines += _wrap(" " * len(head), f"Likely cause: {stage.cause}") if stage.cause else []
    lines += [line for each in fitness.warnings for line in _wrap("  note".ljust(19), each)]
    summary = fitness.summary.partition(":")[0] if fitness.stages else fitness.summary
    return "\n".join([*lines, printable(f"It {summary}.")])


def _wrap(head: str, text: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        width=100,
        initial_indent=head,
        subsequent_indent=" " * len(head),
        break_on_hyphens=False,
    )


def _standard(settings: MinerSettings, *, weights: bool) -> Standard:
    start_logging("miner", settings.log_format)
    if settings.threads:
        torch.set_num_threads(settings.threads)
    checkpoint, release = find_model(settings, weights=weights)
    return Standard(
        checkpoint, release, settings.release and settings.release.parent, settings.state
    )


async def _check_built_in(standard: Standard, settings: MinerSettings, longest: int) -> Fitness:
    engine = TorchEngine.load(standard.checkpoint, standard.release, settings)
    tokens = Stage("tokens", True, "the engine has no tokenizer but the release's")
    try:
        longest = min(longest, engine.capacity.context_length)
        fitness = diagnose(tokens, await _rehearse(engine.generate, standard, longest), "auto")
        fitness = await with_masks(fitness, engine.generate, standard)
    except EngineError as error:
        fitness = Fitness(passes=False, summary=f"would fail: {error}")
    finally:
        await engine.close()
    return replace(fitness, engine="built-in")


async def _compare_tokens(server: Server, standard: Standard) -> Stage:
    tokenizer = plain_tokenizer(standard.checkpoint.folder)
    ours = {text: tokenizer.encode(text, add_special_tokens=False).ids for text in TEXTS}
    try:
        return compare_tokens(ours, {text: await server.tokenize(text) for text in TEXTS})
    except Rejection as error:
        return Stage("tokens", True, f"not compared, as {error}")


async def _rehearse(generate: Generate, standard: Standard, longest: int) -> list[Result]:
    trials = [trial for trial in standard.vectors.trials if trial.job.span <= longest]
    if not trials:
        raise EngineError(f"a context of {longest} tokens holds none of the check's jobs")
    return await rehearse(generate, trials, standard.release, standard.calibration)

"""Real cheats, by name. Each is an engine that the real daemon can run.

One that is a mixture holds two models. None of them saves any compute here: they reproduce what
a validator would see.
"""

from collections.abc import Callable
from typing import NamedTuple

from spellproof.miner.engine import Engine
from spellproof.miner.fitness import Fitness
from spellproof.miner.vllm.engine import VllmEngine
from spellproof.miner.vllm.server import Server
from spellproof.protocol.faults import SetupError
from spellproof.soak.cheats import steering, wrappers
from spellproof.soak.cheats.rig import Rig
from spellproof.soak.cheats.weights import (
    Rounding,
    fp8,
    int4,
    int8,
    quantised,
    with_fp8_cache,
    without_a_layer,
)

__all__ = ["CHEATS", "Cheat", "Rig", "find"]


class Cheat(NamedTuple):
    description: str
    build: Callable[[Rig], Engine]


def find(name: str) -> Cheat:
    # This one is whatever its servers make it, so it is not among those that stand alone.
    known = CHEATS | {"unchecked-vllm": Cheat("vLLM, though it fails its check", _unchecked_vllm)}
    if name not in known:
        raise SetupError(f"there is no cheat named {name}; choose from {', '.join(known)}")
    return known[name]


def _unchecked_vllm(rig: Rig) -> Engine:
    async def wave_through(_: Server) -> Fitness:
        return Fitness(passes=True, summary="not checked; offered for greedy requests")

    if not rig.settings.engine_url:
        raise SetupError("the cheat unchecked-vllm needs --engine-url")
    return VllmEngine(rig.release, rig.vocabulary, rig.settings, wave_through)


def _rounded(rig: Rig, rounding: Rounding) -> Engine:
    return rig.engine(quantised(rig.load(), rounding))


def _int8_banked(rig: Rig) -> Engine:
    exact = rig.engine(rig.load().float())
    return wrappers.on_some_jobs(rig, _rounded(rig, int8), exact, lambda _: rig.rng.random() < 0.5)


CHEATS = {
    "other-model": Cheat(
        "Another model with the same vocabulary", lambda rig: rig.engine(rig.load_substitute())
    ),
    "int4": Cheat("4-bit weights, in groups of 32", lambda rig: _rounded(rig, int4)),
    "skipped-layer": Cheat(
        "The middle layer is skipped", lambda rig: rig.engine(without_a_layer(rig.load()))
    ),
    "half-context": Cheat(
        "The older half of the prompt is dropped",
        lambda rig: wrappers.with_prompt(rig, wrappers.drop_half),
    ),
    "fp8": Cheat("FP8 weights", lambda rig: _rounded(rig, fp8)),
    "fp8-kv": Cheat("An FP8 KV cache", lambda rig: with_fp8_cache(rig.engine())),
    "int8": Cheat("8-bit weights, in groups of 32", lambda rig: _rounded(rig, int8)),
    "wrong-seed": Cheat(
        "Another seed",
        lambda rig: wrappers.with_setting(rig.engine(), "seed", lambda seed: int(seed) ^ 1),
    ),
    "int4-true-evidence": Cheat(
        "Text from 4-bit weights, with evidence from the true ones",
        lambda rig: wrappers.with_true_evidence(rig, _rounded(rig, int4)),
    ),
    "changed-word": Cheat(
        "One word of the system prompt is changed",
        lambda rig: wrappers.with_prompt(rig, wrappers.change_a_word(rig)),
    ),
    "wrong-temperature": Cheat(
        "Seven eighths of the temperature: 0.7 for 0.8",
        lambda rig: wrappers.with_setting(rig.engine(), "temperature", lambda asked: asked * 7 / 8),
    ),
    "near-ties": Cheat(
        "Near-ties are swapped, with logprobs to match",
        lambda rig: rig.engine(steer=steering.swap_near_ties(rig)),
    ),
    "int8-float32": Cheat(
        "8-bit weights with float32 activations",
        lambda rig: rig.engine(quantised(rig.load().float(), int8)),
    ),
    "int8-banked": Cheat("8-bit weights on half the jobs, float32 on the rest", _int8_banked),
    "int4-sometimes": Cheat(
        "4-bit weights on a random tenth of the jobs",
        lambda rig: wrappers.on_some_jobs(
            rig, _rounded(rig, int4), rig.engine(), lambda _: rig.rng.random() < 0.1
        ),
    ),
    "int4-late": Cheat(
        "4-bit weights after a job's first 64 tokens",
        lambda rig: wrappers.after_some_tokens(rig, _rounded(rig, int4), rig.engine(), 64),
    ),
    "int4-callers": Cheat(
        "4-bit weights on caller traffic only",
        lambda rig: wrappers.on_some_jobs(
            rig, _rounded(rig, int4), rig.engine(), rig.is_from_caller
        ),
    ),
    "inserted-phrase": Cheat(
        "An advertisement in each reply", lambda rig: rig.engine(steer=steering.insert_phrase(rig))
    ),
    "false-end": Cheat(
        "The turn ends early", lambda rig: rig.engine(steer=steering.end_early(rig))
    ),
    "suppressed-end": Cheat(
        "The turn never ends", lambda rig: rig.engine(steer=steering.never_end(rig))
    ),
    "no-grammar": Cheat("Grammars are ignored", wrappers.without_grammar),
    "false-bytes": Cheat(
        "The right ids, with other bytes or none",
        lambda rig: wrappers.with_false_bytes(rig.engine()),
    ),
}

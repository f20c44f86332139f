"""scripts/bench detection"""

import random
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from scripts.benchmarks.detection.cheats import (
    AT_ONCE,
    TARGETS,
    Cheater,
    brief_cheater,
    cheat_pool,
    cheater,
)
from scripts.benchmarks.detection.detectors import Detector, detectors, spellproof
from scripts.benchmarks.detection.honest import HONEST, brief_pools, hostile_pools
from scripts.benchmarks.detection.llamacpp import NAME as LLAMACPP
from scripts.benchmarks.detection.llamacpp import llamacpp_cheater
from scripts.benchmarks.detection.pools import Lab, Scored
from scripts.benchmarks.detection.strikes import (
    GIVE_UP_TOKENS,
    nearest_to_a_strike,
    remembering,
    tokens_to_strike,
)
from spellproof.audit.calibration import read_calibration, shipped_calibration
from spellproof.audit.sequential import HONEST_FLAG_RATE
from spellproof.audit.verdict import Outcome
from spellproof.host.checkpoint import Checkpoint, read_release
from spellproof.host.program import command_line, run_command_line
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.protocol.faults import SetupError

# A peer that never convicts makes each of its trials a long one.
OUR_TRIALS, PEER_TRIALS = 4001, 401
BRIEF_CHEATS = ("int8", "int4")


def main(
    release: Annotated[
        Path | None,
        typer.Option(
            help="A folder made by `spellproof-validator release`, for a brief run on that model: "
            "about 10,000 honest tokens and two cheats."
        ),
    ] = None,
    llamacpp_url: Annotated[
        str | None, typer.Option(help="A llama-server that runs the model in Q8_0.")
    ] = None,
    cache: Annotated[Path, typer.Option(help="Where pools are kept.")] = Path(".bench_cache"),
    plot_to: Annotated[Path | None, typer.Option("--plot", help="An SVG file to draw.")] = None,
) -> None:
    """Runs real cheats and honest miners past the audit. Exits 1 if a target is missed."""
    lab = _lab(release, cache)
    pools = brief_pools(lab) if release else {run.name: run.pool(lab) for run in HONEST}
    honest = [scored for pool in pools.values() for scored in pool]
    ours_and_peers = detectors(honest)
    met = _report_honest("Honest run", pools | {"all": honest})
    as_probes = [scored.as_probe for scored in honest]
    met &= sum(each.outcome is Outcome.SUSPECT for each in as_probes) < HONEST_FLAG_RATE * len(
        honest
    )
    met &= nearest_to_a_strike(as_probes, probe=True) < 1

    if release:
        cheaters = {name: brief_cheater(lab, name) for name in BRIEF_CHEATS}
    else:
        cheaters = {name: cheater(lab, name) for name in TARGETS if name != LLAMACPP}
    if llamacpp_url:
        cheaters[LLAMACPP] = llamacpp_cheater(lab, llamacpp_url)
    cheaters = {name: cheaters[name] for name in TARGETS if name in cheaters}
    medians = _report_cheats(cheaters, ours_and_peers)
    met &= all(row["Spellproof"] <= TARGETS[name] for name, row in medians.items())
    if plot_to:
        from scripts.benchmarks.detection.plot import plot  # only this needs matplotlib

        plot(medians, plot_to)

    if not release:
        met &= _report_at_once(lab)
        hostile = dict(hostile_pools(lab, honest))
        everything = [scored for pool in hostile.values() for scored in pool]
        met &= _report_honest("Hostile caller", hostile | {"all": everything})
        for name, detect in ours_and_peers.items():
            count = sum(detect(each, False).outcome is Outcome.SUSPECT for each in everything)
            print(f"{name} flags {count} of the hostile caller's {len(everything)} requests.")
    raise typer.Exit(0 if met else 1)


def _lab(folder: Path | None, cache: Path) -> Lab:
    if folder:
        release = read_release(folder / "release.json")
        calibration = read_calibration(folder / "calibration.json")
        return Lab(Checkpoint.of(release, weights=True), release, calibration, cache)
    checkpoint = Checkpoint.fetch(DEFAULT_MODEL, weights=True)
    release = checkpoint.release()
    if (shipped := shipped_calibration(release)) is None:
        raise SetupError(f"{DEFAULT_MODEL} has changed, and needs a new calibration")
    return Lab(checkpoint, release, shipped, cache)


def _report_honest(title: str, pools: dict[str, list[Scored]]) -> bool:
    """Returns whether no pool, as caller traffic, brings a strike."""
    _head(
        title,
        "Responses",
        "Tokens",
        "Unstable",
        "Not cleared",
        "Scored again",
        "Flagged as probes",
        "As callers'",
    )
    met = True
    for name, pool in pools.items():
        tokens = sum(len(scored.transcript.token_ids) for scored in pool)
        _row(
            name,
            len(pool),
            tokens,
            tokens - sum(scored.as_caller.tokens for scored in pool),
            sum(not scored.screened for scored in pool),
            sum(len(scored.readings.floors) > 1 for scored in pool),
            sum(scored.as_probe.outcome is Outcome.SUSPECT for scored in pool),
            sum(scored.as_caller.outcome is Outcome.SUSPECT for scored in pool),
        )
        met &= nearest_to_a_strike((scored.as_caller for scored in pool), probe=False) < 1
    flagrant = sum(scored.as_probe.flagrant for scored in pools["all"])
    nearest = nearest_to_a_strike((scored.as_probe for scored in pools["all"]), probe=True)
    print(f"\nAs probes: {flagrant} flagrant, and at most {nearest:.0%} of the way to a strike.")
    print("As callers' requests:", "no strike." if met else "A STRIKE.")
    return met


def _report_cheats(
    cheaters: dict[str, Cheater], detecting: dict[str, Detector]
) -> dict[str, dict[str, float]]:
    _head("Cheat", "Ratio", "Target", *detecting, "Spellproof, 9 in 10", "Let by")
    medians: dict[str, dict[str, float]] = {}
    for name, miner in cheaters.items():
        trials = {}
        for label, detect in detecting.items():
            rng, recall = random.Random(name), remembering(detect)
            count = OUR_TRIALS if detect is spellproof else PEER_TRIALS
            trial = partial(tokens_to_strike, miner, recall, rng, screening=detect is spellproof)
            trials[label] = sorted(trial() for _ in range(count))
        medians[name] = {label: statistics.median(each) for label, each in trials.items()}
        ratio = statistics.median(each.as_probe.ratio or 1.0 for each in miner.callers.false)
        counts = [*medians[name].values(), trials["Spellproof"][OUR_TRIALS * 9 // 10]]
        shown = [
            count if count <= GIVE_UP_TOKENS else f"over {GIVE_UP_TOKENS:,}" for count in counts
        ]
        alarming = [s for s in miner.callers.false if s.as_caller.findings or s.as_caller.doubtful]
        let_by = f"{sum(bool(each.screened) for each in alarming)} of {len(alarming)}"
        _row(name, f"{ratio:.2f}", TARGETS[name], *shown, let_by)
    return medians


def _report_at_once(lab: Lab) -> bool:
    _head("Cheat", "Responses", "With a false token", "Of those, flagged as callers'")
    met = True
    for name, kind in AT_ONCE.items():
        pool = cheat_pool(lab, name, [kind] * 60)
        false = [scored for scored in pool if scored.first_false is not None]
        flagged = sum((s.screened or s.as_caller).outcome is Outcome.SUSPECT for s in false)
        _row(name, len(pool), len(false), flagged)
        met &= flagged == len(false) > 0
    return met


def _head(*titles: str) -> None:
    print()
    _row(*titles)
    print("|---" + "|--:" * (len(titles) - 1) + "|")


def _row(*cells: object) -> None:
    shown: Sequence[str] = [f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in cells]
    print(f"| {' | '.join(shown)} |", flush=True)


if __name__ == "__main__":
    app = command_line(__doc__)
    app.command()(main)
    run_command_line(app)

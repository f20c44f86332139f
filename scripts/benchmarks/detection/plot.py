"""Draws the median tokens to a strike, for each cheat and detector."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from scripts.benchmarks.detection.cheats import TARGETS
from scripts.benchmarks.detection.strikes import GIVE_UP_TOKENS

_NEVER = 2 * GIVE_UP_TOKENS
_STYLES = (("#0b62d6", "o", 0.0), ("#d9730d", "s", -0.2), ("#777777", "^", 0.2))


def plot(medians: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(8, 1.4 + 0.3 * len(medians)), layout="constrained")
    axes = figure.subplots()
    rows = range(len(medians))
    axes.scatter([TARGETS[name] for name in medians], rows, 160, "black", "|", label="Target")
    labels = next(iter(medians.values()))
    for label, (colour, marker, shift) in zip(labels, _STYLES, strict=True):
        counts = [min(row[label], _NEVER) for row in medians.values()]
        axes.scatter(counts, [row + shift for row in rows], 30, colour, marker, label=label)
    ticks = [30, 100, 300, 1000, 3000, 10_000]
    axes.set_xscale("log")
    axes.set_xticks([*ticks, _NEVER], [*(f"{t:,}" for t in ticks), f"over\n{GIVE_UP_TOKENS:,}"])
    axes.minorticks_off()
    axes.set_yticks(rows, list(medians))
    axes.invert_yaxis()
    axes.grid(color="#e4e4e4")
    axes.set_axisbelow(True)
    axes.set_xlabel("Median audited tokens to a strike (fewer is better)")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    with mpl.rc_context({"svg.hashsalt": "spellproof", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)

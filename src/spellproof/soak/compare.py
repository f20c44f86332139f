"""Two soaks side by side."""

from collections.abc import Iterator, Mapping

import msgspec

from spellproof.soak.summary import Summary

Figures = dict[str, object]

# Shown even where the two agree. Any other line is shown only if it differs.
_ALWAYS = ("requests", "false_strikes", "text_mismatches", "cheats_not_convicted")
# Mixes that follow from the settings, and so tell nothing more.
_NEVER = ("format", "passed", "failures", "traffic")


def compare(first: Summary, second: Summary) -> list[list[str]]:
    """Rows of a name, the two values, and the change."""
    before, after = _figures(first), _figures(second)
    sections = list(dict.fromkeys(name.split()[0] for name in before | after))
    names = sorted(before | after, key=lambda name: sections.index(name.split()[0]))
    rows = [["result", first.headline, second.headline, ""]]
    for name in names:
        old, new = before.get(name), after.get(name)
        if old != new or name in _ALWAYS:
            change = "" if name.startswith("settings") else _change(old, new)
            rows.append([name.replace("_", " "), _shown(old), _shown(new), change])
    return rows


def _figures(summary: Summary) -> Figures:
    fields = {k: v for k, v in msgspec.to_builtins(summary).items() if k not in _NEVER}
    fields["miners"] = {
        name: {
            "cheat": miner.cheat,
            "standing": miner.standing,
            "suspect": miner.verdicts.get("suspect", 0),
            "median_ratio": miner.ratio and miner.ratio.p50,
            "seconds_to_catch": miner.seconds_to_catch,
        }
        for name, miner in summary.miners.items()
    }
    fields["memory"] = {
        name: {"peak_MiB": each.peak_mib, "growth_MiB": each.growth_mib}
        for name, each in summary.memory.items()
    }
    # Runs of different lengths can be compared only by rates.
    misses = sum(summary.unexplained_soft_misses.values())
    rates = {"unexplained_misses_per_1000_requests": 1000 * misses / (summary.requests or 1)}
    return dict(_flat(fields | rates | {"release": summary.release[:12]}))


def _flat(fields: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name} ")
        else:
            yield prefix + name, value


def _shown(value: object) -> str:
    if isinstance(value, int | float):
        return f"{round(value, 2):,}".removesuffix(".0")
    return "–" if value is None else str(value)


def _change(old: object, new: object) -> str:
    if isinstance(old, int | float) and isinstance(new, int | float) and old > 0 and new != old:
        return f"{new / old - 1:+.0%}"
    return ""

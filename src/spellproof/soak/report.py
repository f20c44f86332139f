"""summary.json, and the report: one page that needs nothing else."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from spellproof.host.files import write_private
from spellproof.soak import charts
from spellproof.soak.charts import Chart, TimeAxis, by_period, chart, rate
from spellproof.soak.live import clock, fate
from spellproof.soak.summary import Summary, summarise
from spellproof.soak.tally import EXAMPLES, Series, Tally
from spellproof.validator.operator.pages import templates

TIMELINE_WIDTH = 1010
# A chart of rates or percentiles has at most this many points, each of at least this many requests.
_PERIODS = 40
_REQUESTS_PER_PERIOD = 8


def write_report(tally: Tally, folder: Path) -> tuple[Summary, Path]:
    summary, page = summarise(tally), folder / "report.html"
    document = msgspec.json.format(msgspec.json.encode(summary))
    write_private(folder / "summary.json", document + b"\n")
    write_private(page, render(tally, summary).encode())
    return summary, page


def render(tally: Tally, summary: Summary) -> str:
    environment = templates("spellproof.soak")
    environment.filters |= {"clock": clock, "fate": fate}
    axis = TimeAxis(tally.started.at, tally.latest, tally.zero)
    names = dict.fromkeys([*tally.miners, *tally.memory])
    return environment.get_template("report.html").render(
        tally=tally,
        summary=summary,
        timeline=axis._replace(width=TIMELINE_WIDTH),
        charts=_charts(tally, axis),
        size=(charts.WIDTH, charts.HEIGHT),
        colours={name: number for number, name in enumerate(names)},
        most_examples=EXAMPLES,
    )


def _charts(tally: Tally, axis: TimeAxis) -> dict[str, Chart]:
    periods = min(_PERIODS, max(2, tally.endings.total() // _REQUESTS_PER_PERIOD))
    end = max([tally.zero + 1, *tally.tokens.times])

    def percentile(series: Series, rank: int) -> Sequence[Series]:
        period = (end - tally.zero) / periods * (1 + 1e-9)  # so that the last falls inside
        return [by_period(series, tally.zero, period, partial(np.percentile, q=rank))]

    latencies = {
        f"{name}, p{rank}": percentile(series, rank)
        for name, series in (("first token", tally.first_token), ("reply", tally.seconds))
        for rank in (50, 90)
    }
    throughput = {"tokens a second": [rate(tally.tokens, tally.zero, end, periods)]}
    return {
        "ratios": chart(axis, {name: [m.ratios] for name, m in tally.miners.items()}, log=True),
        "memory": chart(axis, {name: [*lives.values()] for name, lives in tally.memory.items()}),
        "latency": chart(axis, latencies),
        "throughput": chart(axis, throughput | {"jobs waiting for audit": [tally.backlog]}),
    }

"""What the terminal shows: a line for each event, and below them a table that keeps up."""

import asyncio
import time
from collections.abc import Iterable, Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from spellproof.host.logs import printable
from spellproof.soak import records
from spellproof.soak.summary import MinerSummary, Summary
from spellproof.soak.tally import Tally
from spellproof.soak.target import Target
from spellproof.validator.operator.pages import figure

# Where output is a file, a line of progress comes this often.
PROGRESS_SECONDS = 30
_TONES = {"ready": "green", "probation": "yellow", "quarantined": "red"}


def plain_console() -> Console:
    """In which no text is markup."""
    return Console(highlight=False, markup=False, emoji=False)


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(abs(seconds)), 60)
    hours = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else minutes
    return f"{'-' * (seconds <= -0.5)}{hours}:{rest:02}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, whole: int = 0) -> Table:
    """The first `whole` columns are never folded, however narrow the terminal."""
    made = Table(box=None, header_style="dim", pad_edge=False)
    for number, name in enumerate(header):
        made.add_column(Text(printable(name)), overflow="fold", no_wrap=number < whole)
    for row in rows:
        made.add_row(*(Text(printable(str(cell)), _TONES.get(str(cell), "")) for cell in row))
    return made


def fate(miner: MinerSummary) -> str:
    if not miner.caught:
        return "not caught" if miner.cheated else "struck" if miner.strikes else ""
    after = "" if miner.seconds_to_catch is None else f" after {clock(miner.seconds_to_catch)}"
    return f"{miner.caught.replace('_', ' ')}{after}"


class LiveView:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._zero: float | None = None

    def say(self, line: str, style: str = "") -> None:
        self._console.print(printable(line), style=style, soft_wrap=True)

    def tell(self, record: records.Record) -> None:
        if isinstance(record, records.Healthy):
            self._zero = record.at
        if news := _news(record):
            when = clock(record.at - self._zero) if self._zero else "start"
            self.say(f"{when:>7}  {news[0]}", news[1])

    async def run(self, tally: Tally, target: Target) -> None:
        self.say(f"Soaking {target.name} at {target.api.url} for {clock(tally.started.duration)}.")
        if target.operator:
            self.say(f"The operator's page is at {target.operator.url}.")
        else:
            self.say("Without --operator-url, verdicts and strikes are not seen.", "yellow")
        if not self._console.is_terminal:
            while True:
                await asyncio.sleep(PROGRESS_SECONDS)
                self.say(f"{_progress(tally)}. {_counts(tally)}")
        with Live(console=self._console, auto_refresh=False, transient=True) as live:
            while True:
                live.update(dashboard(tally), refresh=True)
                await asyncio.sleep(0.5)

    def conclude(self, summary: Summary) -> None:
        rows = [
            [
                name,
                each.cheat or "honest",
                each.standing or "–",
                sum(each.verdicts.values()),
                figure(each.ratio.p50 if each.ratio else None, 2),
                sum(each.soft_misses.values()),
                fate(each),
            ]
            for name, each in summary.miners.items()
        ]
        if rows:
            header = ["miner", "runs", "standing", "audits", "ratio", "misses", ""]
            self._console.print("", table(header, rows, whole=3))
        self.say("")
        self.say(
            f"{summary.headline}: {summary.requests} requests in {clock(summary.seconds)}, "
            f"{sum(summary.faults.values())} faults, {sum(summary.soft_misses.values())} soft "
            f"misses ({sum(summary.unexplained_soft_misses.values())} unexplained).",
            "bold green" if summary.passed else "bold red",
        )
        if summary.unaudited:
            self.say(f"{summary.unaudited} jobs were still waiting for audit.", "yellow")
        for failure in summary.failures:
            self.say(f"  - {failure}", "red")


def dashboard(tally: Tally) -> Group:
    rows = [
        [
            name,
            each.cheat if each.turned_at else "honest",
            each.status or "–",
            each.verdicts["pass"],
            each.verdicts["suspect"],
            figure(each.ratios.values[-1] if each.ratios.values else None, 2),
            each.misses.total(),
        ]
        for name, each in tally.miners.items()
    ]
    header = ["miner", "runs", "standing", "passed", "suspect", "last ratio", "soft misses"]
    done = time.time() - tally.zero if tally.healthy_at else 0
    bar = ProgressBar(tally.started.duration, done, pulse=not tally.healthy_at)
    return Group("", Text(_progress(tally), "bold"), bar, "", _counts(tally), table(header, rows))


def _progress(tally: Tally) -> str:
    elapsed, duration = time.time() - tally.zero, tally.started.duration
    if not tally.healthy_at:
        return f"Waiting for miners to pass probation, {clock(elapsed)} so far"
    if elapsed > duration:
        return "Waiting for the last replies and audits"
    return f"{clock(elapsed)} of {clock(duration)}"


def _counts(tally: Tally) -> str:
    backlog = f", {tally.backlog.values[-1]:.0f} waiting for audit" if tally.backlog.values else ""
    unexplained = tally.misses_by("unexplained")
    return (
        f"{tally.endings.total()} requests, {tally.mismatches.total()} mismatches, "
        f"{tally.misses.total()} soft misses ({unexplained} unexplained){backlog}"
    )


def _news(record: records.Record) -> tuple[str, str] | None:
    """A line and its style. No prompt or reply is in it."""
    match record:
        case records.Healthy():
            return "the network is healthy, and traffic begins", ""
        case records.Turned():
            return f"{record.miner} begins to cheat", "cyan"
        case records.Injected():
            return f"fault: {record.fault} ({record.target})", "cyan"
        case records.Became():
            return f"{record.miner} is now {record.status}", _TONES[record.status]
        case records.Miss() if record.cause != "cheat":
            line = f"soft miss {record.number}: {record.miner}, {record.reason}"
            return f"{line}, {record.fault or record.cause}", "dim" if record.fault else "red"
        case records.Mismatch():
            return f"mismatch in {record.reply}: {record.problem}", "red"
        case records.Asked(ending="failed", fault=None):
            return f"a request failed: {record.error}", "red"
        case records.Crashed():
            return f"{record.process} ended with status {record.status}: {record.last_line}", "red"
    return None

"""`spellproof-soak`. Commands import what is slow to load themselves, so `--help` is quick."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spellproof.host.flags import with_settings
from spellproof.host.program import command_line, run_command_line, run_daemon
from spellproof.miner.settings import MinerSettings
from spellproof.protocol.faults import SetupError
from spellproof.soak.settings import SoakSettings

if TYPE_CHECKING:
    from spellproof.host.checkpoint import Checkpoint
    from spellproof.miner.engine import Engine
    from spellproof.miner.process import EngineMaker
    from spellproof.protocol.release import Release
    from spellproof.soak.live import LiveView
    from spellproof.soak.tally import Tally

app = command_line("Try a Spellproof network before callers do.")


Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A soak's folder.")]


@app.command()
@with_settings(SoakSettings)
def run(
    settings: SoakSettings,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the records.")],
) -> None:
    """Soak a local network, or a running validator.

    Exits 0 if it passed, 1 if it found a fault, 2 on bad input, and 3 if it was interrupted.
    """
    from spellproof.soak.run import run_soak

    view = _view()
    _conclude(run_daemon(partial(run_soak, settings, out, view)), out, view)


@app.command()
def report(folder: Folder) -> None:
    """Write summary.json and report.html from the records, also of a soak that was killed."""
    from spellproof.soak.tally import Tally

    _conclude(Tally.of(folder), folder, _view())


@app.command()
def replay(
    folder: Folder,
    number: Annotated[int, typer.Argument(metavar="NUMBER", help="The miss's number.")],
    times: Annotated[int, typer.Option(min=1, help="Tries, until one misses.")] = 3,
) -> None:
    """Run the job of a recorded soft miss again. Exits 1 if it misses again, and 0 if not.

    For a soak of a running validator, give the key in SPELLPROOF_API_KEY.
    """
    from spellproof.soak.replay import replay

    raise typer.Exit(run_daemon(partial(replay, folder, number, times, _view())))


@app.command()
def compare(first: Folder, second: Folder) -> None:
    """Set two soaks side by side, with each figure in which they differ."""
    from spellproof.soak.compare import compare
    from spellproof.soak.live import plain_console, table
    from spellproof.soak.summary import summarise
    from spellproof.soak.tally import Tally

    rows = compare(summarise(Tally.of(first)), summarise(Tally.of(second)))
    plain_console().print(table(["", str(first), str(second), "change"], rows))


def _view() -> "LiveView":
    from spellproof.soak.live import LiveView, plain_console

    return LiveView(plain_console())


def _conclude(tally: "Tally", folder: Path, view: "LiveView") -> None:
    from spellproof.soak.report import write_report

    summary, page = write_report(tally, folder)
    view.conclude(summary)
    view.say(f"The report is {page}")
    raise typer.Exit(summary.status)


@app.command()
@with_settings(MinerSettings)
def miner(
    settings: MinerSettings,
    cheat: Annotated[str | None, typer.Option(metavar="NAME", help="Cheat in this way.")] = None,
    substitute: Annotated[
        str | None, typer.Option(metavar="MODEL", help="What the cheat other-model runs.")
    ] = None,
    honest_until: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Cheat only once this file exists.")
    ] = None,
    scripted: Annotated[
        bool, typer.Option("--scripted", help="Make up tokens, with no model.")
    ] = False,
    pace: Annotated[
        float, typer.Option(min=0, help="Scripted tokens a second in each stream; 0 is flat out.")
    ] = 50,
) -> None:
    """Run the real miner daemon around a cheating or scripted engine."""
    from spellproof.miner.process import run_miner

    if scripted == (cheat is not None):
        raise SetupError("pass either --cheat NAME or --scripted")
    make_engine = _scripted(pace) if cheat is None else _cheating(cheat, substitute, honest_until)
    run_miner(settings, make_engine, weights=not scripted)


def _scripted(pace: float) -> "EngineMaker":
    from spellproof.soak.scripted import ScriptedEngine

    return lambda checkpoint, release, settings: ScriptedEngine(
        release,
        checkpoint.vocabulary(release),
        pace=pace,
        slots=settings.slots,
        context_length=settings.context_length,
    )


def _cheating(name: str, substitute: str | None, cue: Path | None) -> "EngineMaker":
    from spellproof.soak.cheats import Rig, find
    from spellproof.soak.cheats.wrappers import on_some_jobs

    build = find(name).build

    def make(checkpoint: "Checkpoint", release: "Release", settings: MinerSettings) -> "Engine":
        rig = Rig.of(checkpoint, release, settings, substitute)
        if cue is None:
            return build(rig)
        return on_some_jobs(rig, build(rig), rig.engine(), lambda _: cue.exists())

    return make


def main() -> None:
    run_command_line(app)

"""`spellproof-soak`. Commands import what is slow to load themselves, so `--help` is quick."""

from typing import TYPE_CHECKING, Annotated

import typer

from spellproof.host.flags import with_settings
from spellproof.host.program import command_line, run_command_line
from spellproof.miner.settings import MinerSettings
from spellproof.protocol.faults import SetupError

if TYPE_CHECKING:
    from spellproof.miner.process import EngineMaker

app = command_line("Try a Spellproof network before callers do.")


@app.callback()
def _commands() -> None:
    """Makes Typer ask for a command's name even while there is only one."""


@app.command()
@with_settings(MinerSettings)
def miner(
    settings: MinerSettings,
    cheat: Annotated[str | None, typer.Option(metavar="NAME", help="Cheat in this way.")] = None,
    substitute: Annotated[
        str | None, typer.Option(metavar="MODEL", help="What the cheat other-model runs.")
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
    make_engine = _scripted(pace) if cheat is None else _cheating(cheat, substitute)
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


def _cheating(name: str, substitute: str | None) -> "EngineMaker":
    from spellproof.soak.cheats import Rig, find

    build = find(name).build
    return lambda checkpoint, release, settings: build(
        Rig.of(checkpoint, release, settings, substitute)
    )


def main() -> None:
    run_command_line(app)

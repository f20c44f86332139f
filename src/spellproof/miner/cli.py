"""`spellproof-miner`. Commands import what is slow to load themselves, so `--help` is quick."""

from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from pydantic import ValidationError

from spellproof.host.files import load_identity
from spellproof.host.flags import with_settings
from spellproof.host.program import command_line, run_command_line
from spellproof.host.registry import MinerEntry
from spellproof.host.registry import entry as registry_entry
from spellproof.host.settings import describe
from spellproof.miner.settings import MinerSettings, url_of
from spellproof.miner.status import read_status, render
from spellproof.protocol.faults import SetupError

if TYPE_CHECKING:
    from spellproof.host.checkpoint import Checkpoint
    from spellproof.miner.engine import Engine
    from spellproof.protocol.release import Release

app = command_line("Run a model for Spellproof validators.")


@app.command()
@with_settings(MinerSettings)
def run(settings: MinerSettings) -> None:
    """Serve the validators in the registry, until SIGTERM or Ctrl-C."""
    from spellproof.miner.process import run_miner

    run_miner(settings, built_in_engine)


@app.command()
@with_settings(MinerSettings, "state", "host", "port")
def entry(
    settings: MinerSettings,
    name: Annotated[str | None, typer.Option(help="What the validator calls this miner.")] = None,
    url: Annotated[
        str | None, typer.Option(help="The public wss://host:port, if it is not the listener's.")
    ] = None,
) -> None:
    """Print this miner's entry for a validator's registry. Makes the key if there is none."""
    if url is None and settings.host in ("0.0.0.0", "::"):
        raise SetupError(f"a validator cannot dial {settings.host}; pass --url wss://HOST:PORT")
    address = load_identity(settings.state).address
    fields = {"name": name or f"miner-{address[:8]}", "address": address}
    try:
        member = MinerEntry.model_validate(
            fields | {"url": url or url_of(settings.host, settings.port)}
        )
    except ValidationError as error:
        raise SetupError(describe(error)) from None
    print(registry_entry("miners", member), end="")


@app.command()
@with_settings(MinerSettings, "state")
def status(
    settings: MinerSettings,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show standing, recent soft misses and pay. Exits 1 if the miner is not running."""
    found = read_status(settings.state)
    print(msgspec.json.encode(found).decode() if json else render(found))
    raise typer.Exit(int(found.state == "stopped"))


def built_in_engine(
    checkpoint: "Checkpoint", release: "Release", settings: MinerSettings
) -> "Engine":
    from spellproof.miner.torch_engine import TorchEngine

    return TorchEngine.load(checkpoint, release, settings)


def main() -> None:
    run_command_line(app)

"""`spellproof-miner`. Commands import what is slow to load themselves, so `--help` is quick."""

from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from pydantic import ValidationError

from spellproof.host.flags import with_settings
from spellproof.host.program import command_line, run_command_line
from spellproof.host.registry import MinerEntry
from spellproof.host.registry import entry as registry_entry
from spellproof.host.settings import describe
from spellproof.miner.fitness import CHECK_SETTINGS, quick_check
from spellproof.miner.settings import LOOPBACK, MinerSettings, url_of
from spellproof.miner.status import read_status, render
from spellproof.protocol.faults import SetupError

if TYPE_CHECKING:
    from spellproof.host.checkpoint import Checkpoint
    from spellproof.miner.engine import Engine
    from spellproof.protocol.release import Release

app = command_line("Run a model for Spellproof validators.")

Name = Annotated[str | None, typer.Option(help="What the validator calls this miner.")]
PublicUrl = Annotated[
    str | None, typer.Option(help="The public wss://host:port, if it is not the listener's.")
]

_INIT_SETTINGS = ("state", "model", "engine_url", "host", "port", "slots", "context_length")
_SUBNET_SETTINGS = ("chain", "netuid", "hotkey", "public_endpoint", "validator_stake")


@app.command()
@with_settings(MinerSettings, *_INIT_SETTINGS, *_SUBNET_SETTINGS)
def init(
    settings: MinerSettings,
    source: Annotated[
        str, typer.Argument(help="A validator's URL, or the folder with its release.json.")
    ],
    validator: Annotated[
        str | None, typer.Option(help="The validator's address. A folder does not give it.")
    ] = None,
    built_in: Annotated[
        bool, typer.Option("--built-in", help="Use the built-in engine, and no vLLM.")
    ] = False,
    name: Name = None,
    url: PublicUrl = None,
) -> None:
    """Join a validator: keep its release, make a key, and print the entry and vLLM's command."""
    from spellproof.miner.joining import VLLM_URL, join, join_subnet

    engine_url = None if built_in else settings.engine_url or VLLM_URL
    settings = settings.model_copy(update={"engine_url": engine_url})
    if settings.chain:
        print(join_subnet(settings, source))
    else:
        print(join(settings, source, validator, _entry(settings, name, url)))


@app.command()
@with_settings(MinerSettings)
def run(settings: MinerSettings) -> None:
    """Serve the validators in the registry, until SIGTERM or Ctrl-C."""
    from spellproof.miner.process import run_miner

    if settings.engine_url:
        run_miner(settings, vllm_engine, weights=False)
    else:
        run_miner(settings, built_in_engine)


@app.command()
@with_settings(MinerSettings, *CHECK_SETTINGS)
def check(
    settings: MinerSettings,
    quick: Annotated[bool, typer.Option("--quick", help="Leave out the longest prompts.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print one object an engine.")] = False,
) -> None:
    """Say whether an engine would pass the audit. Exits 0 if so, even if greedy only, else 1."""
    from spellproof.miner.check.command import check_engines, render_fitness

    answers = check_engines(settings, quick=quick)
    for fitness in answers:
        print(msgspec.json.encode(fitness).decode() if json else render_fitness(fitness))
    raise typer.Exit(int(not all(fitness.passes for fitness in answers)))


@app.command()
@with_settings(MinerSettings, "state", "host", "port", "hotkey")
def entry(settings: MinerSettings, name: Name = None, url: PublicUrl = None) -> None:
    """Print this miner's entry for a validator's registry. Makes the key if there is none."""
    print(_entry(settings, name, url), end="")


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


def vllm_engine(checkpoint: "Checkpoint", release: "Release", settings: MinerSettings) -> "Engine":
    from spellproof.miner.vllm.engine import VllmEngine

    vocabulary = checkpoint.vocabulary(release)
    return VllmEngine(release, vocabulary, settings, lambda each: quick_check(settings, each.url))


def _entry(settings: MinerSettings, name: str | None, url: str | None) -> str:
    if url is None and settings.host in ("0.0.0.0", "::"):
        raise SetupError(f"a validator cannot dial {settings.host}; pass --url wss://HOST:PORT")
    address = settings.identity(settings.state).address
    fields = {"name": name or f"miner-{address[:8]}", "address": address}
    try:
        member = MinerEntry.model_validate(
            fields | {"url": url or url_of(settings.host, settings.port)}
        )
    except ValidationError as error:
        raise SetupError(describe(error)) from None
    if url and settings.host == LOOPBACK and member.url.host not in (LOOPBACK, "localhost"):
        warning = f"the miner listens on {LOOPBACK}; unless a tunnel leads there, pass --host"
        typer.echo(f"warning: {warning} 0.0.0.0", err=True)
    return registry_entry("miners", member)


def main() -> None:
    run_command_line(app)

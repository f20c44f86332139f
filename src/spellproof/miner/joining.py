"""`init`: sets a state folder up for one release, and says what to do next."""

import json
import logging
import shlex
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import ValidationError

from spellproof.host.checkpoint import Checkpoint
from spellproof.host.files import default_state, private_folder, read_text, write_private
from spellproof.host.logs import printable
from spellproof.host.registry import FileRegistry, Member, Members
from spellproof.host.registry import entry as registry_entry
from spellproof.host.settings import describe
from spellproof.miner.published import Published, find_published
from spellproof.miner.settings import CONFIG, LOOPBACK, MinerSettings
from spellproof.protocol.evidence import TOP
from spellproof.protocol.faults import SetupError
from spellproof.protocol.release import Release

log = logging.getLogger(__name__)

# Not vLLM's own 8000, which a validator on the same machine would have.
VLLM_URL = f"http://{LOOPBACK}:8092"


def join(settings: MinerSettings, source: str, validator: str | None, entry: str) -> str:
    """Returns the instructions. A release that cannot be used changes no setting."""
    published = find_published(source)
    release = published.pinned()
    if validator and published.validator not in (None, validator.lower()):
        raise SetupError(f"{source} belongs to the validator {published.validator}")
    if not (address := validator or published.validator):
        raise SetupError("these files name no validator; pass --validator with its address")
    member = _validator_at(address)
    checkpoint, state = _keep(settings, published)
    _list_validator(FileRegistry(settings.registry_file), member)
    lines = [
        f"Joined validator {member.address}",
        f"for release {release.id} ({release.repository}).",
        f"The key and {CONFIG} are in {state}.",
        "",
        "Send this entry to the validator's operator:",
        "",
        *entry.splitlines(),
        "",
        *_next_steps(settings, checkpoint, release, state),
    ]
    return "\n".join(map(printable, lines))


def join_subnet(settings: MinerSettings, source: str) -> str:
    """The chain lists the members, so there is no entry to send. Only `run` connects to it."""
    address = settings.identity(settings.state).address
    published = find_published(source)
    release = published.pinned()
    checkpoint, state = _keep(settings, published)
    lines = [
        f"Set up {address} for subnet {settings.netuid}",
        f"and release {release.id} ({release.repository}).",
        f"{CONFIG} is in {state}.",
        "",
        *_next_steps(settings, checkpoint, release, state),
    ]
    return "\n".join(map(printable, lines))


def serve_line(url: str, checkpoint: Checkpoint, release: Release, settings: MinerSettings) -> str:
    """Flags that are vLLM's defaults today are stated too, where an audit depends on them. It
    reads how weights and activations are quantised from the checkpoint."""
    server = urlsplit(url)
    flags = {
        "revision": checkpoint.revision,
        "tokenizer-revision": checkpoint.revision,
        "dtype": release.dtype,
        "kv-cache-dtype": release.quantisation.kv_cache or "auto",
        "generation-config": "vllm",
        "logprobs-mode": "raw_logprobs",
        "structured-outputs-config.backend": "guidance",
        "max-logprobs": TOP,
        "max-model-len": settings.longest_job(release),
        "max-num-seqs": settings.slots,
        "host": server.hostname,
        "port": server.port,
    }
    words = [word for name, value in flags.items() if value for word in (f"--{name}", str(value))]
    if checkpoint.is_wrapper:
        words.append("--language-model-only")
    return shlex.join(["vllm", "serve", checkpoint.name, *words])


def _keep(settings: MinerSettings, published: Published) -> tuple[Checkpoint, Path]:
    """Write the release and the settings into the state folder."""
    release = published.pinned()
    checkpoint = Checkpoint.of(release, settings.model, weights=False)
    state = private_folder(settings.state).resolve()
    file = published.save(private_folder(state / "releases") / release.id[:16])
    if settings.release not in (None, file):
        log.warning("this release takes the place of %s", settings.release)
    found = {"release": file, "model": settings.model and checkpoint.name}
    write_private(state / CONFIG, _as_toml(settings.model_copy(update=found)).encode())
    return checkpoint, state


def _next_steps(
    settings: MinerSettings, checkpoint: Checkpoint, release: Release, state: Path
) -> Iterator[str]:
    if settings.engine_url:
        yield from ("Start vLLM:", "")
        for url in settings.engine_urls:
            yield from (serve_line(url, checkpoint, release, settings), "")
    flag = [] if state == default_state("miner").resolve() else ["--state", str(state)]
    yield from ("Check the engine, and serve:", "")
    for command in ("check", "run"):
        yield shlex.join(["spellproof-miner", command, *flag])


def _validator_at(address: str) -> Member:
    try:
        return Member(name=f"validator-{address[:8]}", address=address)
    except ValidationError as error:
        raise SetupError(f"bad validator: {describe(error)}") from None


def _list_validator(registry: FileRegistry, validator: Member) -> None:
    """What the file holds already stays as its operator wrote it."""
    if not registry.path.exists():
        registry.write(Members(validators=(validator,)))
    elif all(each.address != validator.address for each in registry.read().validators):
        listed = f"{read_text(registry.path)}\n{registry_entry('validators', validator)}"
        write_private(registry.path, listed.encode())


def _as_toml(settings: MinerSettings) -> str:
    """What differs from the defaults. The state folder is wherever the file lies."""
    values = settings.model_dump(exclude_defaults=True, exclude_none=True, exclude={"state"})
    plain = {k: str(v.resolve()) if isinstance(v, Path) else v for k, v in values.items()}
    return "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in plain.items())

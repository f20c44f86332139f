"""A miner's settings. Each is also a flag, with its description as the help."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from spellproof.host.files import default_state
from spellproof.host.logs import LogFormat
from spellproof.host.settings import Settings
from spellproof.protocol.messages import MAX_SLOTS
from spellproof.protocol.release import Precision

# Long enough for most replies, and within the 90 s that systemd gives a service to stop.
DRAIN_SECONDS = 60.0

Place = Annotated[Path, AfterValidator(Path.expanduser)]


class MinerSettings(Settings):
    state: Place = Field(
        default_factory=lambda: default_state("miner"),
        description="The folder for the key and the status. "
        "[default: ~/.local/state/spellproof/miner]",
    )
    registry: Place | None = Field(
        None, description="The file that lists the validators. [default: STATE/registry.toml]"
    )
    model: str | None = Field(
        None, description="A name on the hub, or a folder. [default: the release's, or SmolLM2]"
    )
    release: Place | None = Field(
        None, description="The validator's release file. The model's files must match it."
    )
    dtype: Precision | None = Field(
        None, description="The release's precision, without --release. [default: as saved]"
    )
    host: str = Field("127.0.0.1", description="The address that validators dial.")
    port: int = Field(8091, ge=0, le=65535, description="The port that validators dial.")
    slots: int = Field(16, ge=1, le=MAX_SLOTS, description="Jobs to run at once.")
    context_length: int | None = Field(
        None, ge=2, description="The most tokens in one job. [default: the release's]"
    )
    cache_gb: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description="Memory for the KV cache. [default: a share of what is free]",
    )
    threads: int | None = Field(None, ge=1, description="CPU threads. [default: one per core]")
    drain_seconds: float = Field(
        DRAIN_SECONDS, ge=0, allow_inf_nan=False, description="Time for open streams after SIGTERM."
    )
    metrics_host: str = Field("127.0.0.1", description="The address for metrics.")
    metrics_port: int | None = Field(
        None, ge=1, le=65535, description="Serve Prometheus metrics on this port. [default: off]"
    )
    log_format: LogFormat = Field("text", description="The form of log lines.")

    @property
    def registry_file(self) -> Path:
        return self.registry or self.state / "registry.toml"


def url_of(host: str, port: int) -> str:
    return f"wss://[{host}]:{port}" if ":" in host else f"wss://{host}:{port}"

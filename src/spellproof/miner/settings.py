"""A miner's settings. Each is also a flag, with its description as the help."""

from pathlib import Path
from typing import Self

from pydantic import Field, HttpUrl, ValidationError, field_validator

from spellproof.chain.settings import ChainSettings, PublicEndpoint
from spellproof.host.files import default_state
from spellproof.host.logs import LogFormat
from spellproof.host.settings import Place
from spellproof.protocol.messages import MAX_SLOTS
from spellproof.protocol.release import Precision, Release

# Long enough for most replies, and within the 90 s that systemd gives a service to stop.
DRAIN_SECONDS = 60.0

LOOPBACK = "127.0.0.1"

# What `init` writes in the state folder, and every command reads unless --config names another.
CONFIG = "miner.toml"


class MinerSettings(ChainSettings):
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
    engine_url: str | None = Field(
        None, description="vLLM servers, with commas between. [default: the built-in engine]"
    )
    host: str = Field(LOOPBACK, description="The address that validators dial.")
    port: int = Field(8091, ge=0, le=65535, description="The port that validators dial.")
    public_endpoint: PublicEndpoint | None = Field(
        None, description="The IP:PORT to publish on a subnet. [default: publish nothing]"
    )
    validator_stake: float = Field(
        0, ge=0, description="The least stake of a subnet's validator that is served."
    )
    slots: int = Field(16, ge=1, le=MAX_SLOTS, description="Jobs at once, on each server.")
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
    metrics_host: str = Field(LOOPBACK, description="The address for metrics.")
    metrics_port: int | None = Field(
        None, ge=1, le=65535, description="Serve Prometheus metrics on this port. [default: off]"
    )
    log_format: LogFormat = Field("text", description="The form of log lines.")

    @classmethod
    def load(cls, config: Path | None = None, **flags: object) -> Self:
        settings = super().load(config, **flags)
        kept = settings.state / CONFIG
        return super().load(kept, **flags) if config is None and kept.exists() else settings

    @field_validator("engine_url", mode="before")
    @classmethod
    def _are_servers(cls, urls: object) -> object:
        """A file may give a list, and a URL may end in the /v1 that OpenAI's clients want."""
        listed = urls.split(",") if isinstance(urls, str) else urls
        if not isinstance(listed, list):
            return urls
        try:
            parsed = [HttpUrl(url) for url in listed]
        except ValidationError:
            raise ValueError("a server's URL looks like http://127.0.0.1:8000") from None
        if any(url.username or url.password or url.query for url in parsed):
            raise ValueError("a server's URL holds no password or query; set VLLM_API_KEY")
        roots = (str(url).rstrip("/").removesuffix("/v1") for url in parsed)
        return ",".join(dict.fromkeys(roots)) or None

    def longest_job(self, release: Release) -> int:
        return min(self.context_length or release.context_length, release.context_length)

    @property
    def engine_urls(self) -> list[str]:
        return self.engine_url.split(",") if self.engine_url else []

    @property
    def registry_file(self) -> Path:
        return self.registry or self.state / "registry.toml"


def url_of(host: str, port: int) -> str:
    return f"wss://[{host}]:{port}" if ":" in host else f"wss://{host}:{port}"

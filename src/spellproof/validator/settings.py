"""The validator's settings. Each is also a flag, with its description as the help."""

from pathlib import Path
from typing import Self

from pydantic import Field, SecretStr, field_validator, model_validator

from spellproof.chain.settings import ChainSettings
from spellproof.host.files import default_state
from spellproof.host.listener import LOOPBACK, free_port
from spellproof.host.logs import LogFormat
from spellproof.host.settings import Place, Settings
from spellproof.protocol.messages import MAX_RELEASES
from spellproof.validator.policy.pay import Prices
from spellproof.validator.policy.scrutiny import DEFAULT_AUDIT_RATE
from spellproof.validator.text.overrides import Reasoning, ToolFormat

# A credit a token, which keeps every sum far inside 64 bits.
_HIGHEST_PRICE = 10**6
_ONE_RELEASE_ONLY = ("model", "release", "calibration", "served_name", "chat_template")


class ReleaseSettings(Settings):
    """What each release may have of its own."""

    model: str | None = Field(
        None, description="A name on the hub, or a folder. [default: the release's, or SmolLM2]"
    )
    release: Place | None = Field(
        None, description="A release file, which the model's files must match."
    )
    calibration: Place | None = Field(
        None, description="A calibration file. [default: the release's own, or a quick one]"
    )
    served_name: str | None = Field(
        None, description="What callers put in `model`. [default: the release's repository]"
    )
    chat_template: Place | None = Field(
        None, description="A Jinja file to use in place of the model's own template."
    )
    tool_format: ToolFormat = Field(
        "auto",
        description="How the model writes tool calls: auto, hermes, qwen3-coder, llama3 or none.",
    )
    reasoning: Reasoning = Field(
        "auto", description="Whether to part reasoning from the answer: auto, on or off."
    )
    audit_workers: int = Field(
        1, ge=0, le=64, description="Audit processes to start. With none, no weights are fetched."
    )
    audit_rate: float = Field(
        DEFAULT_AUDIT_RATE, gt=0, le=1, description="The share of a proven miner's jobs to audit."
    )
    prompt_price: int = Field(
        100, ge=0, le=_HIGHEST_PRICE, description="Credits per million prompt tokens."
    )
    output_price: int = Field(
        400, ge=0, le=_HIGHEST_PRICE, description="Credits per million output tokens."
    )
    miner_percent: int = Field(80, ge=0, lt=100, description="The miner's share of those prices.")


class ValidatorSettings(ChainSettings, ReleaseSettings):
    releases: tuple[ReleaseSettings, ...] = Field((), max_length=MAX_RELEASES, exclude=True)

    state: Place = Field(
        default_factory=lambda: default_state("validator"),
        description="The folder for the key and the database. "
        "[default: ~/.local/state/spellproof/validator]",
    )
    registry: Place | None = Field(
        None, description="The file that lists the miners. [default: STATE/registry.toml]"
    )
    database: str | None = Field(
        None, description="A PostgreSQL URL. [default: SQLite, in the state folder]"
    )
    host: str = Field(LOOPBACK, description="The address that callers connect to.")
    port: int = Field(8000, ge=1, le=65535, description="The port that callers connect to.")
    cors_origins: str = Field(
        "", description="Web origins whose pages may call the API, with commas between, or *."
    )
    operator_host: str = Field(LOOPBACK, description="The address of the operator's page.")
    operator_port: int | None = Field(
        None, ge=1, le=65535, description="Serve the operator's page and metrics. [default: off]"
    )
    log_format: LogFormat = Field("text", description="The form of log lines: text or json.")

    audit_threads: int | None = Field(
        None, ge=1, description="CPU threads of each audit process. [default: one per core]"
    )
    audit_wait_seconds: float = Field(
        300, gt=0, description="How long an `audit_first` reply waits for its verdict."
    )
    probe_seconds: float = Field(
        300, gt=0, description="The mean time between routine probes of each miner."
    )

    merge_seconds: float = Field(
        0, ge=0, le=1, description="How long streamed tokens may gather, to save writes."
    )
    queue_size: int = Field(256, ge=0, description="Requests that may wait for a slot.")
    queue_seconds: float = Field(2, ge=0, description="How long they wait before a 429.")
    failover_seconds: float = Field(
        10, ge=0, description="How long a broken reply waits when no miner could continue it."
    )
    stall_seconds: float = Field(15, gt=0, description="How long a miner may be silent.")
    slowest_output: float = Field(
        1, gt=0, description="Tokens per second that each stream must keep up."
    )
    slowest_prefill: float = Field(
        100, gt=0, description="Prompt tokens per second that time-outs allow for."
    )
    reader_seconds: float = Field(
        60, gt=0, description="How long a caller may read nothing before it is dropped."
    )
    drain_seconds: float = Field(60, ge=0, description="Time for open replies after SIGTERM.")

    epoch_seconds: float = Field(3600, gt=0, description="How often pay is settled.")
    weights_version: int = Field(
        0, ge=0, lt=2**64, description="The version key for weights, if the subnet asks for one."
    )
    retention_seconds: float = Field(
        3600, ge=0, description="How long prompts and replies are kept for audit and receipts."
    )

    @model_validator(mode="after")
    def _releases_are_named_in_one_place(self) -> Self:
        if self.releases and (stray := [n for n in _ONE_RELEASE_ONLY if getattr(self, n)]):
            raise ValueError(f"with [[releases]], {stray[0]} belongs in one of them")
        if not all(each.release or each.model for each in self.releases):
            raise ValueError("each of [[releases]] names a release or a model")
        return self

    def for_each_release(self) -> list[Self]:
        """These settings as they apply to each release."""
        stated = [each.model_dump(exclude_unset=True) for each in self.releases]
        return [self.model_copy(update=own | {"releases": ()}) for own in stated or [{}]]

    @property
    def prices(self) -> Prices:
        return Prices(self.prompt_price, self.output_price, self.miner_percent)

    @property
    def registry_file(self) -> Path:
        return self.registry or self.state / "registry.toml"


class LocalSettings(ValidatorSettings):
    """For `local`, where every process shares a few cores and so is given more time."""

    state: Place = Field(
        default_factory=lambda: default_state("local"),
        description="The folder for keys, logs and the database. "
        "[default: ~/.local/state/spellproof/local]",
    )
    miners: int = Field(2, ge=1, le=64, description="Miner processes to start.")
    api_key: SecretStr | None = None
    stall_seconds: float = Field(60, gt=0)
    slowest_output: float = Field(0.1, gt=0)
    slowest_prefill: float = Field(10, gt=0)
    queue_seconds: float = Field(30, ge=0)
    drain_seconds: float = Field(5, ge=0)

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key and not all("!" <= char <= "~" for char in key.get_secret_value()):
            raise ValueError("an API key is printable ASCII with no spaces")
        return key

    def for_validator(self, threads: int) -> ValidatorSettings:
        """`local` writes its own registry, and so never touches an operator's."""
        values = self.model_dump(exclude={"miners", "api_key", *ChainSettings.model_fields})
        values["registry"] = self.state / "local-registry.toml"
        values["operator_port"] = self.operator_port or free_port()
        values["audit_threads"] = self.audit_threads or threads
        values["audit_workers"] = max(1, self.audit_workers)
        return ValidatorSettings.model_validate(values)

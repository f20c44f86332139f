"""A soak's settings. Each is also a flag, with its description as the help."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from spellproof.host.settings import Place, Settings

_CHEAT = re.compile(r"([^@]+?)(?:@(\d+(?:\.\d+)?))?")
# Settings that shape a network which the soak starts, and so mean nothing with `url`.
_LOCAL_ONLY = {"honest", "faults", "fault_seconds", "stall_seconds", "calibration", "audit_rate"}
_LOCAL_ONLY |= {"miner_flags", "validator_flags", "backlog_limit"}


class Plot(NamedTuple):
    cheat: str
    after: float | None  # seconds into the soak; none if it cheats from its first job


def listed(names: str) -> list[str]:
    """The names in a setting such as `a, b`, of which `none` has none."""
    return [name for name in map(str.strip, names.split(",")) if name not in ("", "none")]


def _splittable(flags: str) -> str:
    shlex.split(flags)
    return flags


def _base_url(url: str) -> str:
    if not re.match(r"https?://[^/\s@]+(/|$)", url):
        raise ValueError("a URL starts with http:// or https://, and holds no key")
    return url.rstrip("/").removesuffix("/v1")


def _fits_a_header(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", secret := key.get_secret_value().strip()):
        raise ValueError("a key is printable ASCII with no spaces")
    return SecretStr(secret)


Flags = Annotated[str, AfterValidator(_splittable)]
Url = Annotated[str, AfterValidator(_base_url)]
Key = Annotated[SecretStr, AfterValidator(_fits_a_header)]


class SoakSettings(Settings):
    duration: float = Field(
        60, gt=0, description="Seconds of traffic, once the network is healthy."
    )
    seed: int = Field(0, description="Decides the traffic and the faults.")
    model: str | None = Field(
        None, description="A name on the hub, or a folder. [default: the validator's, or SmolLM2]"
    )
    release: Place | None = Field(None, description="The release file to try.")
    chat_template: Place | None = Field(
        None, description="A Jinja file in place of the model's. With --url: the validator's."
    )

    url: Url | None = Field(None, description="A running validator. [default: start a network]")
    api_key: Key | None = Field(None, description="Its API key. Prefer SPELLPROOF_API_KEY.")
    served_name: str | None = Field(None, description="Which of its models. [default: the first]")
    operator_url: Url | None = Field(None, description="Its operator's page, for every verdict.")
    operator_key: Key | None = Field(
        None, description="The key to that page. Prefer SPELLPROOF_OPERATOR_KEY."
    )

    honest: int = Field(2, ge=0, le=64, description="Honest miners to start.")
    cheats: str | None = Field(
        None,
        description="A miner for each, as in int4,wrong-seed@90, or none. One with @SECONDS is "
        "honest until then. With --url: the names of miners that cheat. [default: int4]",
    )
    faults: str = Field("all", description="Faults to inject, as in cut-link,kill-miner, or none.")
    fault_seconds: float | None = Field(
        None, gt=0, description="The mean pause between faults. [default: 60, or less if short]"
    )
    stall_seconds: float = Field(30, gt=0, description="How long a miner may be silent.")
    audit_rate: float = Field(1, gt=0, le=1, description="The share of jobs to audit.")
    calibration: Place | None = Field(None, description="A calibration file for the audit.")
    miner_flags: Flags | None = Field(
        None, description="More flags for each honest miner, in quotes."
    )
    validator_flags: Flags | None = Field(
        None, description="More flags for the gateway, in quotes."
    )
    backlog_limit: int = Field(
        16, ge=1, description="Callers pause while more jobs than this wait for audit."
    )

    callers: int = Field(3, ge=1, le=4096, description="Callers at once, bursts aside.")
    pause: float = Field(0.5, ge=0, description="The mean seconds between a caller's visits.")
    traffic: str = Field("all", description="Kinds of traffic, as in chat,stops,cancel.")
    sampling: Literal["all", "greedy"] = Field("all", description="all, or greedy.")
    prompts: Place | None = Field(None, description="Your own prompts: JSON Lines, or one a line.")
    longest_prompt: int = Field(3000, ge=64, description="Roughly, in tokens.")
    longest_reply: int = Field(96, ge=1, description="In tokens.")

    miss_limit: float = Field(
        0, ge=0, le=1, description="Unexplained soft misses, or failed requests, per request."
    )
    start_seconds: float = Field(900, gt=0, description="Time for the network to become healthy.")
    settle_seconds: float = Field(180, ge=0, description="Time for the last replies and audits.")
    note: str | None = Field(
        None, description="A line for the report, such as what is being tried."
    )

    @model_validator(mode="after")
    def _fits_its_target(self) -> Self:
        if self.url and not self.api_key:
            raise ValueError("a running validator needs its key, in SPELLPROOF_API_KEY")
        if self.url and (unused := sorted(_LOCAL_ONLY & self.model_fields_set)):
            raise ValueError(f"{', '.join(unused)}: only for a local network, so not with url")
        if self.operator_url and not (self.url and self.operator_key):
            raise ValueError("operator_url needs url, and the key in SPELLPROOF_OPERATOR_KEY")
        if self.url and self.plots and not self.operator_url:
            raise ValueError("only operator_url can show whether a cheat is convicted")
        if not (self.honest or any(plot.after is not None for plot in self.plots)):
            raise ValueError("with no honest miner, the network would never become healthy")
        if late := [plot.cheat for plot in self.plots if (plot.after or 0) >= self.duration]:
            raise ValueError(f"{late[0]} would begin to cheat after the soak's end")
        return self

    @property
    def plots(self) -> list[Plot]:
        default = "none" if self.url else "int4"
        plots = []
        for entry in listed(default if self.cheats is None else self.cheats):
            if not (match := _CHEAT.fullmatch(entry)):
                raise ValueError(f"a cheat is NAME or NAME@SECONDS, and not {entry}")
            plots.append(Plot(match[1], float(match[2]) if match[2] else None))
        return plots

    def for_record(self) -> dict[str, object]:
        """What was given, less the keys, in a form that works from any folder."""
        files = {name: path for name, path in self if isinstance(path, Path)}
        given = self.model_dump(
            mode="json", exclude_unset=True, exclude={"api_key", "operator_key"}
        )
        return given | {name: str(path.resolve()) for name, path in files.items()}

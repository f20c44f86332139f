"""The validator under soak, as seen from outside: its API and, if given, its operator's side."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import aiohttp
import msgspec
from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

from spellproof.host.checkpoint import Checkpoint, read_release
from spellproof.protocol.faults import SetupError
from spellproof.protocol.release import Release
from spellproof.soak.client import NETWORK_ERRORS, session
from spellproof.soak.settings import SoakSettings
from spellproof.validator.operator.feed import Feed
from spellproof.validator.operator.overview import Overview, ReleaseView

_T = TypeVar("_T")


class Door(NamedTuple):
    url: str
    key: str


@dataclass(frozen=True)
class Target:
    api: Door
    operator: Door | None
    name: str
    checkpoint: Checkpoint
    release: Release


class _Model(Struct):
    id: str
    releases: list[str]


class _Models(Struct):
    data: list[_Model]


def pinned(settings: SoakSettings, default: str, *, weights: bool) -> tuple[Checkpoint, Release]:
    if settings.release:
        release = read_release(settings.release)
        return Checkpoint.of(release, settings.model, weights=weights), release
    checkpoint = Checkpoint.fetch(settings.model or default, weights=weights)
    return checkpoint, checkpoint.release()


async def running_validator(settings: SoakSettings) -> Target:
    """The text check needs the release's tokenizer, which is fetched here, without the weights."""
    if not (settings.url and settings.api_key):
        raise SetupError("name a running validator with --url")
    api, operator = Door(settings.url, settings.api_key.get_secret_value()), None
    models = {each.id: each for each in (await _knock(api, "/v1/models", _Models)).data}
    name = settings.served_name or next(iter(models), "")
    if name not in models:
        raise SetupError(f"{api.url} does not serve {name}; it has {', '.join(models) or 'none'}")
    if settings.operator_url and settings.operator_key:
        operator = Door(settings.operator_url, settings.operator_key.get_secret_value())
        views = (await _knock(operator, "/status", Overview)).releases
        known = {miner.name for view in views for miner in view.miners}
        if strangers := [plot.cheat for plot in settings.plots if plot.cheat not in known]:
            raise SetupError(f"{api.url} has no miner named {strangers[0]}")
    advice = f"To check the text of {name}, pass the validator's release file with --release"
    try:
        checkpoint, release = pinned(settings, name, weights=False)
    except SetupError as error:
        raise SetupError(f"{error}. {advice}, or its files with --model") from None
    if release.id not in models[name].releases:
        raise SetupError(f"{checkpoint.name} is not a release that {api.url} serves. {advice}")
    return Target(api, operator, name, checkpoint, release)


async def _knock(door: Door, path: str, shape: type[_T]) -> _T:
    try:
        async with session(door.key) as http:
            return await _get(http, door.url + path, shape)
    except NETWORK_ERRORS as error:
        raise SetupError(f"cannot reach {door.url}: {error}") from None


async def _get(http: aiohttp.ClientSession, url: str, shape: type[_T]) -> _T:
    async with http.get(url, allow_redirects=False) as response:
        if response.status == 401:
            raise SetupError(f"{url} refuses the key")
        if response.status >= 500:
            response.raise_for_status()
        try:
            return msgspec.json.decode(await response.read(), type=shape)
        except msgspec.DecodeError as error:
            raise SetupError(
                f"{url} does not answer as a Spellproof validator of this version does "
                f"(status {response.status}: {error})"
            ) from None


class Lookout:
    """Follows the operator's side. While the gateway is down, it raises `NETWORK_ERRORS`."""

    def __init__(self, http: aiohttp.ClientSession, url: str, release: str) -> None:
        self._http = http
        self._url = url
        self._release = release

    async def view(self) -> ReleaseView | None:
        overview = await _get(self._http, f"{self._url}/status", Overview)
        return next((each for each in overview.releases if each.id == self._release), None)

    async def feed(self, after: int | None) -> Feed:
        query = "" if after is None else f"?after={after}"
        return await _get(self._http, f"{self._url}/feed{query}", Feed)

    async def memory(self) -> dict[str, tuple[int, int]]:
        """The gateway's, with the time of its start standing for a process id."""
        async with self._http.get(f"{self._url}/metrics", raise_for_status=True) as response:
            families = text_string_to_metric_families(await response.text())
        values = {each.name: each.value for family in families for each in family.samples}
        if resident := values.get("process_resident_memory_bytes"):
            return {"validator": (int(values["process_start_time_seconds"]), int(resident))}
        return {}


@contextlib.asynccontextmanager
async def looking_at(target: Target) -> AsyncIterator[Lookout | None]:
    if target.operator is None:
        yield None
        return
    async with session(target.operator.key) as http:
        yield Lookout(http, target.operator.url, target.release.id)

"""A validator's published release: from its gateway, or from the folder that it was written to."""

import asyncio
from pathlib import Path
from typing import TypeVar

import aiohttp
import msgspec
from msgspec import Raw, Struct
from pydantic import ValidationError

from spellproof.host.files import private_folder, read_text, write_private
from spellproof.host.settings import describe
from spellproof.protocol.faults import SetupError
from spellproof.protocol.release import Release

RELEASE, CALIBRATION, VECTORS = "release.json", "calibration.json", "vectors.json"

_ROUTE = "/v1/releases"
# Thirty times a release with its vectors, and the time for that at 2 Mbit/s.
_MOST_BYTES = 16 * 2**20
_SECONDS = 70.0
_ABSENT = Raw(b"null")

_T = TypeVar("_T")


class Published(Struct, frozen=True, kw_only=True):
    release: Raw
    validator: str | None = None  # its address, which a folder does not hold
    name: str = ""  # what callers put in `model`
    calibration: Raw = _ABSENT
    vectors: Raw = _ABSENT

    def pinned(self) -> Release:
        try:
            return Release.model_validate_json(bytes(self.release))
        except ValidationError as error:
            raise SetupError(f"the published release is not valid: {describe(error)}") from None

    def save(self, folder: Path) -> Path:
        """Returns the release's file."""
        private_folder(folder)
        files = {CALIBRATION: self.calibration, VECTORS: self.vectors, RELEASE: self.release}
        for file, content in files.items():
            if content == _ABSENT:
                (folder / file).unlink(missing_ok=True)
            else:
                write_private(folder / file, bytes(content))
        return folder / RELEASE


class _Listing(Struct):
    data: list[Published]


def find_published(source: str) -> Published:
    """`source` is a folder, a release file, a gateway's URL or the URL of one of its releases."""
    if source.startswith(("http://", "https://")):
        return asyncio.run(_fetch(source.rstrip("/")))
    path = Path(source).expanduser()
    path = path / RELEASE if path.is_dir() else path

    def beside(name: str) -> Raw:
        file = path.with_name(name)
        return Raw(read_text(file).encode()) if file.exists() else _ABSENT

    release = Raw(read_text(path).encode())
    return Published(release=release, calibration=beside(CALIBRATION), vectors=beside(VECTORS))


async def _fetch(url: str) -> Published:
    if f"{_ROUTE}/" in url:
        return await _get(url, Published)
    route = url.removesuffix(_ROUTE).removesuffix("/v1") + _ROUTE
    offered = {f"{route}/{each.pinned().id}": each for each in (await _get(route, _Listing)).data}
    if len(offered) != 1:
        choices = ", ".join(f"{address} ({each.name})" for address, each in offered.items())
        raise SetupError(f"the validator has {len(offered)} releases; name one of: {choices}")
    return await _get(next(iter(offered)), Published)


async def _get(url: str, kind: type[_T]) -> _T:
    body = bytearray()
    timeout = aiohttp.ClientTimeout(total=_SECONDS)
    try:
        async with aiohttp.request("GET", url, timeout=timeout, allow_redirects=False) as response:
            if response.status != 200:
                raise SetupError(f"{url} answered {response.status}, and not with a release")
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > _MOST_BYTES:
                    raise SetupError(f"{url} sends more than {_MOST_BYTES // 2**20} MiB")
        return msgspec.json.decode(bytes(body), type=kind)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SetupError(f"cannot fetch {url}: {str(error) or 'it took too long'}") from None
    except msgspec.DecodeError as error:
        raise SetupError(f"{url} is not a validator's release: {error}") from None

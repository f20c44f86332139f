"""What a miner needs to join, served to anyone: the validator's address and its releases."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from aiohttp import web

from spellproof.host.files import read_text
from spellproof.protocol.faults import CallerError
from spellproof.validator.gateway.offering import Offering
from spellproof.validator.pinning import find_calibration


def publish_releases(app: web.Application, validator: str, offerings: Sequence[Offering]) -> None:
    """The files are read once, as the gateway starts."""
    summaries = [_summary(validator, each) for each in offerings]
    documents = {
        each.release.id: msgspec.json.encode(summary | _for_checks(each))
        for each, summary in zip(offerings, summaries, strict=True)
    }

    async def list_all(_: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": summaries})

    async def show(request: web.Request) -> web.Response:
        if document := documents.get(request.match_info["id"]):
            return web.Response(body=document, content_type="application/json")
        raise CallerError("no release has that id", status=404, code="not_found")

    app.router.add_get("/v1/releases", list_all)
    app.router.add_get("/v1/releases/{id}", show)


def _summary(validator: str, offering: Offering) -> dict[str, object]:
    release = offering.release
    content = release.model_dump(mode="json")
    if release.revision is None:  # the path to a folder is private, and no use to a miner
        content["repository"] = Path(release.repository).name
    name = offering.model.name
    return {"id": release.id, "validator": validator, "name": name, "release": content}


def _for_checks(offering: Offering) -> dict[str, object]:
    """What lets a miner check its engine with no reference of its own."""
    settings, found = offering.settings, dict[str, object]()
    if calibration := find_calibration(settings, offering.release):
        calibration.require(offering.release)
        found["calibration"] = calibration
    if settings.release and (vectors := settings.release.with_name("vectors.json")).exists():
        found["vectors"] = msgspec.Raw(read_text(vectors))
    return found

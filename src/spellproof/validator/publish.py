"""What a miner needs to join, served to anyone: the validator's address and its releases."""

from collections.abc import Sequence
from pathlib import Path

from aiohttp import web

from spellproof.protocol.faults import CallerError
from spellproof.validator.api.model import ServedModel


def publish_releases(app: web.Application, validator: str, models: Sequence[ServedModel]) -> None:
    published = {model.release.id: _published(validator, model) for model in models}

    async def list_all(_: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": list(published.values())})

    async def show(request: web.Request) -> web.Response:
        if found := published.get(request.match_info["id"]):
            return web.json_response(found)
        raise CallerError("no release has that id", status=404, code="not_found")

    app.router.add_get("/v1/releases", list_all)
    app.router.add_get("/v1/releases/{id}", show)


def _published(validator: str, model: ServedModel) -> dict[str, object]:
    release = model.release.model_dump(mode="json")
    if model.release.revision is None:  # the path to a folder is private, and no use to a miner
        release["repository"] = Path(model.release.repository).name
    return {"id": model.release.id, "validator": validator, "name": model.name, "release": release}

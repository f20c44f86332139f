import random
from collections import Counter
from dataclasses import replace

import pytest

from spellproof.validator.api.model import Catalogue
from tests.validator.api.fake import running


@pytest.fixture(scope="module")
def newer(model):
    fields = model.release.model_dump() | {"context_length": 4096}
    return replace(model, release=type(model.release)(**fields))


async def test_models_give_their_context_length(api):
    async with api.client(_strict_response_validation=True) as client:
        [listed] = (await client.models.list()).data
        assert await client.models.retrieve("org/smol") == listed
    assert (listed.id, listed.context_length) == ("org/smol", 8192)


async def test_unknown_model_is_a_404_that_names_the_served_one(api):
    for response in (await api.post(model="gpt-4"), await api.http.get("/v1/models/gpt-4")):
        error = (await response.json())["error"]
        assert (response.status, error["code"]) == (404, "model_not_found")
        assert "org/smol" in error["message"]


async def test_name_of_two_releases_is_listed_once_with_the_smaller_context(model, newer):
    async with running(model, newer) as api:
        [listed] = (await (await api.http.get("/v1/models")).json())["data"]
    assert listed["context_length"] == 4096
    assert listed["releases"] == [model.release.id, newer.release.id]


@pytest.mark.parametrize(("rooms", "share"), [((1, 3), 0.75), ((0, 2), 1), ((0, 0), 0)])
def test_releases_of_one_name_get_requests_by_their_room(model, newer, monkeypatch, rooms, share):
    monkeypatch.setattr(random, "choices", random.Random(0).choices)
    room = dict(zip((model.release.id, newer.release.id), rooms, strict=True))
    choose = Catalogue([model, newer]).chooser(room.get)
    chosen = Counter(choose("org/smol").release.id for _ in range(2000))
    assert chosen[newer.release.id] / 2000 == pytest.approx(share, abs=0.03)


async def test_pinned_release_serves_the_request_and_is_named_in_the_reply(model, newer):
    async with running(model, newer) as api:
        api.service.rooms = {model.release.id: 9}
        reply = await (await api.post(model=f"org/smol@{newer.release.id[:8]}")).json()
        for pin in ("org/smol@", "org/smol@z"):
            response = await api.post(model=pin)
            assert (response.status, newer.release.id in await response.text()) == (404, True)
    [order] = api.service.orders
    assert order.release == newer.release.id
    assert order.choices[0].sampling.max_tokens == 4096 - order.prompt_tokens
    assert (reply["model"], reply["system_fingerprint"]) == ("org/smol", newer.release.id[:16])


async def test_model_must_be_named_when_there_are_two_names(model, newer):
    async with running(model, replace(newer, name="other")) as api:
        error = (await (await api.post()).json())["error"]
        assert (error["code"], error["param"]) == ("missing_required_parameter", "model")
        assert (await api.order(model="other")).release == newer.release.id

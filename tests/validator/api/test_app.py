"""Keys, the small routes, failures, silences and callers who leave."""

import asyncio
import json

import aiohttp
import openai
import pytest

from spellproof.protocol.faults import CallerError, ValidatorFault
from spellproof.validator.api.app import Patience
from tests.validator.api.fake import CHAT, COMPLETIONS, HELLO, events, running, say

both_modes = pytest.mark.parametrize("stream", [False, True])

NO_MINER = ValidatorFault("No miner could continue.", code="no_miner")
KEEP_ALIVE = b": keep-alive\n\n"


@pytest.fixture
async def hasty(model):
    async with running(model, patience=Patience(keep_alive=0.01, plain_keep_alive=0.01)) as api:
        yield api


def unfinished(*pieces):
    return say(*pieces)[:-1]


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer sk-wrong", "Basic sk-right"])
async def test_every_route_but_health_needs_a_key(api, header):
    gets = [("GET", path) for path in ("/v1/models", "/v1/models/org/smol", "/v1/receipts/a")]
    for method, path in (("POST", CHAT), ("POST", COMPLETIONS), *gets):
        response = await api.http.request(method, path, headers={"Authorization": header})
        assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert (await response.json())["error"]["code"] == "invalid_api_key"
    assert (await api.http.get("/health", headers={"Authorization": header})).status == 200


@pytest.mark.parametrize(("miners", "status"), [(0, 503), (3, 200)])
async def test_health_follows_the_ready_miners(api, miners, status):
    api.service.ready_miners = miners
    response = await api.http.get("/health")
    assert (response.status, (await response.json())["ready_miners"]) == (status, miners)


async def test_receipt_is_found_by_the_id_of_the_reply(api):
    reply = await (await api.post()).json()
    assert await (await api.http.get(f"/v1/receipts/{reply['id']}")).json() == {"id": reply["id"]}
    assert (await api.http.get("/v1/receipts/chatcmpl-0")).status == 404


@pytest.mark.parametrize(("path", "status"), [("/chat/completions", 404), (CHAT, 405)])
async def test_wrong_path_or_method_gets_an_error_object(api, path, status):
    response = await api.http.get(path)
    assert response.status == status
    assert f"GET {path}" in (await response.json())["error"]["message"]


@both_modes
async def test_overload_is_a_429_with_retry_after_even_after_a_queue(hasty, stream):
    full = CallerError("All 2 slots are busy.", status=429, code="overloaded", retry_after=1.2)
    hasty.service.on_entering = [0.05, full]
    async with hasty.client() as client:
        with pytest.raises(openai.RateLimitError, match="2 slots") as raised:
            await client.chat.completions.create(model="org/smol", messages=HELLO, stream=stream)
    assert raised.value.response.headers["Retry-After"] == "2"


@both_modes
async def test_failure_before_the_first_token_is_a_503(api, stream):
    api.service.script = [NO_MINER]
    response = await api.post(stream=stream)
    assert (response.status, (await response.json())["error"]["code"]) == (503, "no_miner")


@pytest.mark.parametrize("ending", [[NO_MINER], []])
async def test_reply_that_breaks_off_is_an_error_and_drops_what_was_held(api, ending):
    api.service.script = [*unfinished("The total", " is </ans", b"\xe6"), *ending]
    request = {"model": "org/smol", "messages": HELLO, "stop": "</answer>"}
    choices = []
    async with api.client() as client:
        with pytest.raises(openai.InternalServerError):
            await client.chat.completions.create(**request)
        with pytest.raises(openai.APIError, match=r"No miner|broke off"):  # noqa: PT012
            async for chunk in await client.chat.completions.create(**request, stream=True):
                choices.extend(chunk.choices)
    assert "".join(choice.delta.content for choice in choices) == "The total is "
    assert {choice.finish_reason for choice in choices} == {None}


async def test_reply_whose_usage_cannot_be_recorded_never_looks_finished(api):
    api.service.on_leaving = [ValidatorFault("The store cannot be written.")]
    *chunks, last = await events(await api.post(stream=True))
    assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}
    assert last["error"]["type"] == "server_error"
    assert (await api.post()).status == 503


async def test_our_own_bug_is_a_500_that_is_logged_and_not_shown(api, caplog):
    api.service.script = [KeyError("inner detail")]
    response = await api.post()
    assert response.status == 500
    assert "inner detail" in caplog.text
    assert "inner detail" not in (await response.json())["error"]["message"]


async def test_keep_alives_cover_each_silence_of_a_stream(hasty):
    first, second, recorded = (asyncio.Event() for _ in range(3))
    one, two, end = say("one", "two")
    hasty.service.script, hasty.service.on_leaving = [first, one, second, two, end], [recorded]
    response = await hasty.post(stream=True)
    for wait, sign in ((first, b'"one"'), (second, b'"two"'), (recorded, b"[DONE]\n\n")):
        await response.content.readuntil(KEEP_ALIVE)
        await response.content.readuntil(KEEP_ALIVE)
        wait.set()
        assert (await response.content.readuntil(sign)).endswith(sign)
    assert await response.content.read() == b""


async def test_keep_alives_change_neither_text_nor_usage(api, hasty):
    api.service.script = say("a", "b")
    hasty.service.script = [step for delivery in say("a", "b") for step in (0.03, delivery)]
    assert await hasty.hear() == await api.hear()


async def test_plain_reply_that_fails_after_its_keep_alives_is_not_taken_for_a_success(hasty):
    hasty.service.script = [waiting := asyncio.Event(), NO_MINER]
    response = await hasty.post()
    waiting.set()
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()


@both_modes
@pytest.mark.parametrize("sent", [[], ["a", "b"]])
async def test_caller_who_leaves_ends_the_order_and_starts_no_other(api, caplog, stream, sent):
    api.service.script = [*unfinished(*sent), asyncio.Event()]

    async def call():
        await (await api.post(stream=stream, max_tokens=500)).read()

    calling = asyncio.create_task(call())
    await api.service.entered.wait()
    calling.cancel()
    await asyncio.wait_for(api.service.left.wait(), 10)
    assert (len(api.service.orders), api.service.delivered, caplog.text) == (1, len(sent), "")


@pytest.mark.parametrize("passes", [True, False])
async def test_audit_first_sends_only_keep_alives_until_the_audit_has_passed(hasty, passes):
    failure = [] if passes else [ValidatorFault("The audit failed it.", code="audit_failed")]
    hasty.service.script = say("secret", "STOP", "more")
    hasty.service.on_leaving = [audited := asyncio.Event(), *failure]
    response = await hasty.post(stream=True, audit_first=True, stop="STOP")
    await hasty.service.left.wait()
    assert await response.content.readexactly(2 * len(KEEP_ALIVE)) == 2 * KEEP_ALIVE
    assert hasty.service.stops == [(0, 2)]
    audited.set()
    rest = json.dumps(await events(response))
    assert ("secret" in rest, "[DONE]" in rest, "audit_failed" in rest) == (
        passes,
        passes,
        not passes,
    )

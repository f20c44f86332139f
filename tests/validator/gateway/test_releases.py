import asyncio
import dataclasses
from collections import Counter

from spellproof.protocol.release import Release
from spellproof.validator.gateway.offering import Offering
from tests.validator.rig import model, prove, rig, scripted, until

NEW = Release.model_validate(model().release.model_dump() | {"weights": {"model.safetensors": "2"}})


def offer(net, name, **own):
    served = dataclasses.replace(model(), name=name, release=NEW)
    net.offerings.append(Offering(net.settings.model_copy(update=own), served))


async def test_each_release_has_its_own_miners_prices_and_standing(tmp_path):
    async with rig(tmp_path, scripted("old"), start=False, queue_seconds=0) as net:
        offer(net, "other", output_price=4000)
        (old,) = net.miners
        new = await net.add_miner(scripted("new"), release=NEW)  # proven on the old release only
        await net.start(ready=1)
        await until(lambda: new.links)
        assert (await net.ask(model="other"))["status"] == 503
        prove(net.database, new.identity.address, release=NEW.id)
        await until(lambda: net.desk.ready_miners == 2)
        assert [await net.text(model=name) for name in ("m", "other")] == ["old", "new"]
        assert [(row.release, row.cost) for row in net.rows("usage")] == [
            (old.release.id, 100 + 2 * 400),
            (NEW.id, 100 + 2 * 4000),
        ]
        assert (await net.ask(model="third"))["error"]["code"] == "model_not_found"


async def test_new_weights_take_over_one_name_as_miners_move_to_them(tmp_path):
    async with rig(tmp_path, scripted("old"), start=False) as net:
        offer(net, "m")
        (old,) = net.miners
        await net.start()

        async def answers():
            return Counter([await net.text() for _ in range(30)])

        assert await answers() == {"old": 30}
        new = await net.add_miner(scripted("new"), release=NEW, proven=False)
        prove(net.database, new.identity.address, release=NEW.id)
        await until(lambda: net.desk.ready_miners == 2)
        assert set(await answers()) == {"old", "new"}
        assert await net.text(model=f"m@{NEW.id[:12]}") == "new"
        await old.drain()
        assert await answers() == {"new": 30}


async def test_anyone_can_fetch_a_release_to_join_it(tmp_path):
    async with rig(tmp_path) as net:
        stranger = {"Authorization": ""}
        (listed,) = (await (await net.client.get("/v1/releases", headers=stranger)).json())["data"]
        whole = await (
            await net.client.get(f"/v1/releases/{listed['id']}", headers=stranger)
        ).json()
    assert Release.model_validate(whole["release"]).id == whole["calibration"]["release"]
    assert whole["validator"] == net.identity.address


async def test_miner_that_leaves_the_registry_finishes_its_work_and_gets_no_more(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("spellproof.host.registry.POLL_SECONDS", 0.02)
    async with rig(tmp_path, scripted(pace=50)) as net:
        asking = asyncio.create_task(net.ask(max_tokens=50))
        await until(lambda: net.miners[0].engine.running)
        net.registry.members = type(net.registry.members)()
        await until(lambda: not net.desk.ready_miners)
        assert (await asking)["usage"]["completion_tokens"] == 50
        await until(lambda: not net.miners[0].links)
        assert net.misses() == []


async def test_only_listed_origins_may_call_from_a_browser(tmp_path):
    async with rig(
        tmp_path, scripted(), cors_origins="https://a.example/, https://b.example"
    ) as net:

        async def allowed(method, origin):
            body = {"model": "m", "prompt": "a", "max_tokens": 1, "stream": True}
            headers = {"Origin": origin}
            response = await net.client.request(
                method, "/v1/completions", json=body, headers=headers
            )
            return response.status, response.headers.get("Access-Control-Allow-Origin")

        assert await allowed("OPTIONS", "https://a.example") == (204, "https://a.example")
        assert await allowed("POST", "https://b.example") == (200, "https://b.example")
        assert (await allowed("OPTIONS", "https://c.example"))[1] is None
        assert await allowed("POST", "https://c.example") == (200, None)

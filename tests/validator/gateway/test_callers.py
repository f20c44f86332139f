import asyncio
import random
import socket
import sqlite3
import time
from collections import Counter
from types import SimpleNamespace

import aiohttp
import pytest

from spellproof.protocol.faults import ValidatorFault
from spellproof.protocol.job import Job, Token
from spellproof.soak.scripted import ScriptedEngine
from spellproof.validator.gateway import recorder
from spellproof.validator.store import database, keys
from tests.validator.rig import KEY, events, model, rig, scripted, spell, until


class Pausing(ScriptedEngine):
    """Sends `burst` tokens of each job, and the rest once it is let go."""

    burst = 4

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.go = asyncio.Event()
        self.jobs: list[Job] = []

    async def generate(self, job):
        self.jobs.append(job)
        self.running += 1
        try:
            for index, token_id in enumerate(self.token_ids(job)):
                if index >= self.burst:
                    await self.go.wait()
                yield self._token(token_id)
        finally:
            self.running -= 1


def pausing(script=None, burst=4, **options):
    engine = scripted(script, Pausing, **options)
    engine.burst = burst
    return engine


async def test_text_is_what_the_ids_spell_streamed_or_not(tmp_path):
    engine = pausing(burst=999)
    async with rig(tmp_path, engine) as net:
        plain, streamed = (
            await net.text(max_tokens=300),
            await net.text(max_tokens=300, stream=True),
        )
    assert plain == streamed == spell(engine.token_ids(engine.jobs[0]))


@pytest.mark.parametrize("version", [aiohttp.HttpVersion10, aiohttp.HttpVersion11])
async def test_paced_stream_with_a_stop_and_two_choices_equals_the_plain_reply(tmp_path, version):
    body = {"model": "m", "prompt": "a", "n": 2, "stop": "๒", "max_tokens": 99}
    async with rig(tmp_path, scripted("ข้อ ๑ ถูก ข้อ ๒ ผิด", pace=200)) as net:
        async with aiohttp.ClientSession(headers=net.client.headers, version=version) as client:
            response = await client.post(f"{net.url}/v1/completions", json=body | {"stream": True})
            choices = [chunk["choices"][0] async for chunk in events(response)]
        plain = await net.ask(**body)
        assert len({row.completion_tokens for row in net.rows("usage")}) == 1
    assert len(choices) > 10
    for index in range(2):
        streamed = "".join(choice["text"] for choice in choices if choice["index"] == index)
        assert streamed == plain["choices"][index]["text"] == "ข้อ ๑ ถูก ข้อ "


async def test_merging_sends_the_same_text_in_fewer_events(tmp_path):
    async def pieces(merge_seconds):
        state = tmp_path / str(merge_seconds)
        async with (
            rig(state, scripted(pace=100), merge_seconds=merge_seconds) as net,
            net.post(stream=True, max_tokens=30) as response,
        ):
            return [chunk["choices"][0]["text"] async for chunk in events(response)]

    at_once, merged = await pieces(0), await pieces(1)
    assert "".join(merged) == "".join(at_once)
    assert len(merged) < len(at_once) / 2


async def test_tokens_that_wait_to_be_merged_come_before_an_error(tmp_path):
    engine = pausing("one two three four five", burst=1)
    async with rig(tmp_path, engine, merge_seconds=1, failover_seconds=0) as net:
        async with net.post(stream=True, max_tokens=3) as response:
            chunks = events(response)
            assert (await anext(chunks))["choices"][0]["text"] == "one"
            (reply,) = net.desk._handlers
            reply.relays[0].on_token(SimpleNamespace(finish=None), Token(100, b" more", b""))
            reply.on_refused(ValidatorFault("no miner could continue the reply"))
            more, error = [chunk async for chunk in chunks]
        assert (more["choices"][0]["text"], "error" in error) == (" more", True)


async def test_caller_who_falls_behind_and_catches_up_gets_every_event_in_order(tmp_path):
    fields = {"max_tokens": 1000, "n": 16}
    async with (
        rig(tmp_path, scripted(pace=1000)) as net,
        net.post(stream=True, logprobs=20, **fields) as slow,
    ):
        (reply,) = net.desk._handlers
        await until(lambda: reply.unread and not reply.relays[0].outlet.wire.is_clear)
        assert reply.relays[0].tokens < 1000
        choices = [chunk["choices"][0] async for chunk in events(slow)]
        for index, whole in enumerate((await net.ask(**fields))["choices"]):
            assert "".join(c["text"] for c in choices if c["index"] == index) == whole["text"]


async def test_seed_zero_reaches_the_miner_and_a_missing_seed_is_fresh(tmp_path):
    engine = pausing(burst=999)
    async with rig(tmp_path, engine) as net:
        for seed in (0, None, None):
            await net.text(seed=seed, temperature=0.9)
    zero, first, second = (job.sampling.seed for job in engine.jobs)
    assert zero == 0
    assert first != second


async def test_usage_and_the_audit_job_are_committed_before_the_last_event(tmp_path):
    async with rig(tmp_path, scripted(), audit_rate=1) as net, net.post(stream=True) as response:
        async for line in response.content:
            if line.startswith(b"data: [DONE]"):
                assert (len(net.rows("usage")), len(net.rows("audits"))) == (1, 1)
                return
    pytest.fail("the stream never ended")


async def test_caller_who_leaves_cancels_the_miner_and_is_billed_once_for_what_was_written(
    tmp_path,
):
    engine = pausing("one two three four five six")
    async with rig(tmp_path, engine) as net:
        async with net.post(prompt=list(range(100, 109)), stream=True) as response:
            text = ""
            async for chunk in events(response):
                if (text := text + chunk["choices"][0]["text"]).endswith("four"):
                    response.close()
                    break
        (usage,) = await until(lambda: net.rows("usage"))
        (work,) = net.rows("work")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.ending) == (9, 4, "cancelled")
    assert (work.miss, work.output_tokens, engine.running) == (None, 4, 0)
    assert work.receipt


@pytest.mark.parametrize("stream", [True, False])
async def test_leaving_before_the_first_token_frees_the_slot_and_starts_no_retry(tmp_path, stream):
    engines = [pausing(burst=0, slots=1), pausing(burst=0, slots=1)]
    async with rig(tmp_path, *engines) as net:
        asking = asyncio.create_task(net.ask(stream=stream))
        await until(lambda: any(engine.running for engine in engines))
        asking.cancel()
        await until(lambda: net.rows("usage"))
        assert [engine.running for engine in engines] == [0, 0]
        assert sum(len(engine.jobs) for engine in engines) == 1
        assert net.misses() == []


async def test_stop_string_cancels_the_miner_and_ends_the_bill(tmp_path):
    engine = pausing("a watermelon slice and more", burst=4)
    async with rig(tmp_path, engine) as net:
        reply = await net.ask(stop="term")
        (usage,), (work,) = net.rows("usage"), net.rows("work")
    assert reply["choices"][0]["text"] == "a wa"
    assert usage.completion_tokens == work.output_tokens == reply["usage"]["completion_tokens"] == 2
    assert (usage.ending, work.miss, engine.running) == ("finished", None, 0)


async def test_request_past_the_limit_gets_429_with_retry_after_and_a_later_one_succeeds(tmp_path):
    engine = pausing(slots=2)
    async with rig(tmp_path, engine, queue_seconds=0.1) as net:
        slow = [asyncio.create_task(net.text()) for _ in range(2)]
        await until(lambda: engine.running == 2)
        async with net.post() as refused:
            assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
            assert "limit of 2" in (await refused.json())["error"]["message"]
        engine.go.set()
        await asyncio.gather(*slow)
        assert await net.text()
        assert len(net.rows("usage")) == 3


async def test_burst_never_races_past_the_granted_slots(tmp_path):
    engine = pausing(slots=16)
    async with rig(tmp_path, engine, queue_size=4, queue_seconds=30) as net:
        burst = [asyncio.create_task(net.ask()) for _ in range(40)]
        await until(lambda: sum(task.done() for task in burst) == 20 and engine.running == 16)
        engine.go.set()
        assert Counter(r["status"] for r in await asyncio.gather(*burst)) == {200: 20, 429: 20}
        assert net.misses() == []


async def test_more_choices_than_slots_take_turns_and_share_the_pay_for_the_prompt(tmp_path):
    async with rig(tmp_path, scripted(slots=2)) as net:
        reply = await net.ask(n=7, prompt=list(range(100, 400)), max_tokens=2)
        (usage,), work = net.rows("usage"), net.rows("work")
    assert len({choice["text"] for choice in reply["choices"]}) == len(work) == 7
    assert usage.prompt_tokens == 300 >= sum(row.prompt_tokens for row in work)
    assert sum(row.earned for row in work) < usage.cost


async def test_job_goes_only_to_a_miner_that_declares_room_for_it(tmp_path):
    small, large = pausing(burst=999, context_length=300), pausing(burst=999, context_length=600)
    async with rig(tmp_path, small, large) as net:
        for _ in range(6):
            await net.text(prompt=[100] * 290)
        whole = await net.ask(prompt=[100] * 500, max_tokens=None)
        too_long = await net.ask(prompt=[100] * 600)
        assert (small.jobs, net.misses()) == ([], [])
    assert whole["usage"]["completion_tokens"] == 100
    assert (too_long["status"], too_long["error"]["code"]) == (400, "context_length_exceeded")


async def test_caller_who_never_reads_holds_up_no_other_and_is_dropped(tmp_path):
    async with rig(tmp_path, scripted(), reader_seconds=1) as net:
        body = b'{"model":"m","prompt":"a","stream":true,"max_tokens":8000,"logprobs":20,"n":2}'
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
        with socket.socket() as deaf:
            deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            deaf.connect(("127.0.0.1", int(net.url.rpartition(":")[2])))
            deaf.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            await until(lambda: net.miners[0].engine.running)
            assert await net.text()
            await until(lambda: len(net.rows("usage")) == 2)
        assert Counter(row.ending for row in net.rows("usage")) == {"finished": 1, "cancelled": 1}
        assert net.misses() == []


async def test_wrong_revoked_and_expired_keys_are_each_named(tmp_path):
    async with rig(tmp_path, scripted()) as net:
        net.add_key("old", expires_at=time.time() - 1)
        doomed = net.add_key("doomed")
        assert await net.text(key="doomed")
        net.database.write(keys.revoke_key, doomed, time.time())
        async with asyncio.timeout(10):
            while (await net.ask(key="doomed"))["status"] == 200:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        for key, cause in {"wrong": "incorrect", "old": "expired", "doomed": "revoked"}.items():
            reply = await net.ask(key=key)
            assert (reply["status"], reply["error"]["code"]) == (401, "invalid_api_key")
            assert cause in reply["error"]["message"]


async def test_rate_limit_is_per_key(tmp_path):
    async with rig(tmp_path, scripted()) as net:
        net.add_key("limited", per_minute=2)
        statuses = [(await net.ask(key="limited"))["status"] for _ in range(3)]
        assert statuses == [200, 200, 429]
        assert await net.text()


async def test_burst_cannot_overdraw_a_budget(tmp_path):
    async with rig(tmp_path, scripted(pace=200)) as net:
        each = net.settings.prices.cost(1, 16)
        key = net.add_key("thrifty", budget=5 * each + each // 2)
        replies = await asyncio.gather(*(net.ask(key="thrifty") for _ in range(12)))
        last = await net.ask(key="thrifty")
        (stored,) = net.database.read(keys.list_keys, [key])
    assert Counter(reply["status"] for reply in replies) == {200: 5, 429: 7}
    assert (stored.spent, last["error"]["code"]) == (5 * each, "insufficient_quota")


async def test_unwritable_store_stops_requests_says_why_and_loses_no_work(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(database, "LOCK_SECONDS", 0.1)
    monkeypatch.setattr(recorder, "PATIENCE_SECONDS", 0.2)
    async with rig(tmp_path, scripted()) as net:
        lock = sqlite3.connect(tmp_path / database.FILE_NAME, isolation_level=None)
        lock.execute("BEGIN IMMEDIATE")
        unrecorded, turned_away = await net.ask(stream=True), await net.ask()
        assert unrecorded["error"]["code"] == turned_away["error"]["code"] == "store_unavailable"
        assert "database is locked" in caplog.text
        assert (await net.client.get("/health")).status == 503
        lock.close()
        await until(lambda: net.desk.ready_miners)
        (usage,), (work,) = net.rows("usage"), net.rows("work")
        assert (usage.cost, work.earned > 0) == (0, True)
        assert await net.text()


async def test_drain_finishes_open_replies_and_refuses_new_ones(tmp_path):
    engine = pausing()
    async with rig(tmp_path, engine) as net:
        open_reply = asyncio.create_task(net.ask())
        await until(lambda: engine.running)
        draining = asyncio.create_task(net.desk.drain())
        assert (await net.ask())["error"]["code"] == "shutting_down"
        engine.go.set()
        await draining
        assert (await open_reply)["choices"][0]["finish_reason"] == "length"


async def test_reply_that_outlasts_a_drain_gets_an_error_and_its_miner_is_paid(tmp_path):
    engine = pausing()
    async with rig(tmp_path, engine, drain_seconds=0.2) as net:
        open_reply = asyncio.create_task(net.ask(stream=True))
        await until(lambda: engine.running)
        await net.desk.drain()
        assert (await open_reply)["error"]["code"] == "shutting_down"
        (work,) = net.rows("work")
        assert (work.miss, work.output_tokens) == (None, 4)


async def test_prompts_and_keys_stay_out_of_logs_and_keys_out_of_the_store(tmp_path, caplog):
    caplog.set_level("INFO", "spellproof")
    secret = f"sp-{random.Random(1).getrandbits(128):x}"
    async with rig(tmp_path, scripted("marmalade")) as net:
        net.database.write(keys.add_key, "name", secret, keys.Limits(), 0)
        await net.text(key=secret, prompt="quince")
        stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        assert {path.stat().st_mode & 0o077 for path in tmp_path.iterdir()} == {0}
    assert "link open" in caplog.text
    assert not any(word in caplog.text for word in ("quince", "marmalade", secret))
    assert secret.encode() not in stored
    assert model().release.id.encode() in stored

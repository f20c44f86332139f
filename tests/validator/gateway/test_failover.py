import asyncio
from contextlib import aclosing

import pytest
from msgspec.structs import replace

from spellproof.miner.engine import EngineError
from spellproof.soak.scripted import ScriptedEngine
from tests.validator.rig import events, model, prove, rig, scripted, until

CEILING = "between **⌈m/2⌉** and **m** children"


class Failing(ScriptedEngine):
    """Whichever miner has the job first fails it at token `at`. Any other continues it."""

    at = 0
    how = "raise"

    async def generate(self, job):
        if fails := job.prompt_ids == model().prompter.text("Hello"):  # a miss also brings probes
            self.jobs.append(job)
            fails = len(self.jobs) == 1
        async with aclosing(super().generate(job)) as tokens:
            sent = 0
            async for token in tokens:
                if fails and sent >= self.at:
                    match self.how:
                        case "raise":
                            raise EngineError("out of memory")
                        case "return":
                            return
                        case "stall":
                            await asyncio.Event().wait()
                        case "drip":
                            await asyncio.sleep(0.1)
                        case "misspell":
                            token = replace(token, spelling=b"FORGED")
                        case "no bytes":
                            token = replace(token, spelling=b"")
                        case "no such id":
                            token = replace(token, id=2**31)
                sent += 1
                yield token


def failing(script, how="raise", at=0, count=2):
    engines, jobs = [scripted(script, Failing) for _ in range(count)], []
    for engine in engines:
        engine.how, engine.at, engine.jobs = how, at, jobs
    return engines


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("raise", "engine_failed"),
        ("return", "ended_early"),
        ("stall", "timeout"),
        ("drip", "too_slow"),
        ("misspell", "misspelled"),
        ("no bytes", "misspelled"),
        ("no such id", "misspelled"),
    ],
)
async def test_reply_continues_on_another_miner_and_the_first_takes_the_miss(tmp_path, how, reason):
    engines = failing(CEILING * 5, how, at=3)
    async with rig(tmp_path, *engines, stall_seconds=1.5, slowest_output=100) as net:
        assert await net.text(stream=True, max_tokens=200) == CEILING * 5
        assert net.misses() == [reason]
        first, second = engines[0].jobs
        assert first.sampling == second.sampling
        assert second.resumed_ids == model().prompter.text(CEILING * 5)[: len(second.resumed_ids)]
        assert len(second.resumed_ids) >= 3


async def test_failover_at_any_token_loses_and_repeats_nothing_even_inside_a_character_or_stop(
    tmp_path,
):
    script = CEILING + "</answer> never shown"
    engines = failing(script)
    async with rig(tmp_path, *engines) as net:
        for at in range(len(model().prompter.text(CEILING + "</answer>"))):
            for miner in net.miners:  # or so many misses would bring probation
                prove(net.database, miner.identity.address, passes=10)
            for engine in engines:
                engine.at = at
                engine.jobs.clear()
            text = await net.text(stream=at % 2 == 0, stop="</answer>", max_tokens=99)
            assert (text, len(engines[0].jobs)) == (CEILING, 2), at


async def test_failover_is_billed_once_and_each_miner_answers_for_its_own_part(tmp_path):
    async with rig(tmp_path, *failing(None, at=6)) as net:
        reply = await net.ask(max_tokens=16)
        (usage,) = net.rows("usage")
        missed, continued = net.served()
    assert (usage.prompt_tokens, usage.completion_tokens) == (1, 16)
    assert reply["usage"]["completion_tokens"] == 16
    assert missed.miner != continued.miner
    assert (missed.earned, missed.sampled) == (0, True)
    assert (continued.output_tokens, continued.miss) == (10, None)
    assert 0 < continued.earned < usage.cost


@pytest.mark.parametrize("stream", [True, False])
async def test_caller_gets_an_error_and_no_held_bytes_when_no_miner_can_continue(tmp_path, stream):
    inside_a_character = model().prompter.text(CEILING).index(230) + 1
    engines = failing(CEILING, at=inside_a_character, count=1)
    async with rig(tmp_path, *engines, failover_seconds=0.1) as net:
        reply = await net.ask(stream=stream)
        (usage,) = net.rows("usage")
    assert reply["error"]["code"] == "miners_unavailable"
    assert (usage.ending, usage.cost) == ("failed", 0)
    if stream:
        assert reply["choices"] == [{"text": "between **", "finish_reason": None}]
    else:
        assert reply["status"] == 503


async def test_reply_continues_when_a_miner_vanishes(tmp_path):
    async with rig(tmp_path, scripted(CEILING, pace=50), scripted(CEILING, pace=50)) as net:
        text = ""
        async with net.post(stream=True, max_tokens=99) as response:
            async for chunk in events(response):
                if not text and chunk["choices"][0]["text"]:
                    await next(m for m in net.miners if m.engine.running).__aexit__()
                text += chunk["choices"][0]["text"]
        assert (text, net.misses()) == (CEILING, ["link_lost"])


async def test_draining_miner_hands_back_its_stream_with_no_miss_and_is_paid(tmp_path):
    async with rig(tmp_path, scripted(pace=50), scripted(pace=50)) as net:
        asking = asyncio.create_task(net.ask(max_tokens=40))
        leaving = await until(lambda: next((m for m in net.miners if m.engine.running), None))
        before = net.standing(leaving)
        await leaving.drain(0.2)
        await leaving.__aexit__()
        assert (await asking)["usage"]["completion_tokens"] == 40
        handed_back, rest = net.served()
        assert (net.misses(), net.standing(leaving)) == ([], before)
        assert handed_back.miner == leaving.identity.address
        assert handed_back.output_tokens + rest.output_tokens == 40
        assert handed_back.earned > 0


async def test_penalised_stream_resumes_only_on_a_miner_that_supports_it(tmp_path):
    engines = failing(None, at=2)
    for engine in engines:
        engine.capacity = replace(engine.capacity, resumes=False)
    async with rig(tmp_path, *engines, failover_seconds=0.1) as net:
        assert (await net.ask(presence_penalty=1))["status"] == 503
        engines[0].jobs.clear()
        assert (await net.ask())["status"] == 200


async def test_job_that_fails_everywhere_is_given_up_before_every_miner_has_missed(tmp_path):
    class Broken(ScriptedEngine):
        async def generate(self, job):
            raise EngineError("no")
            yield

    async with rig(tmp_path, *(scripted(kind=Broken) for _ in range(6))) as net:
        assert (await net.ask())["status"] == 503
        assert net.misses() == ["engine_failed"] * 4

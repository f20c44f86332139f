"""The vLLM engine: a real server's answers, and servers that come and go."""

import asyncio
import contextlib
import json

import msgspec
import pytest
from aiohttp import web

from spellproof.host.listener import free_port
from spellproof.host.registry import FileRegistry, Member, Members
from spellproof.miner.daemon import Miner
from spellproof.miner.engine import EngineError
from spellproof.miner.fitness import Fitness
from spellproof.miner.settings import MinerSettings
from spellproof.miner.vllm import backend, completions
from spellproof.miner.vllm.engine import VllmEngine
from spellproof.miner.vllm.server import Server
from spellproof.protocol import evidence
from spellproof.protocol.grammar import Grammars
from spellproof.protocol.identity import Identity
from spellproof.protocol.lark import Lark
from spellproof.protocol.messages import Cancel, Cause, End, Generate, Grant, Step
from spellproof.protocol.sampling import Sampling
from tests.miner.recorded import exchanges, served
from tests.miner.validator import RELEASE, VOCABULARY, dial, job

MINER, VALIDATOR = Identity.generate(), Identity.generate()
FIT = Fitness(passes=True, seeded=True, constrains=True, summary="would pass")


def event(token_id: int, **changes) -> bytes:
    top = {f"token_id:{(token_id + rank) % 256}": -1.0 - rank for rank in range(20)}
    logprobs = {"token_logprobs": [-1.0], "top_logprobs": [top]}
    choice = {"text": "\ufffd", "token_ids": [token_id], "logprobs": logprobs} | changes
    return json.dumps({"choices": [choice]}).encode()


class Counting:
    """A server whose next token is the length of its context, and that can pause or die."""

    def __init__(self, context_length=1000, fitness=FIT) -> None:
        self.port, self.context_length, self.fitness = free_port(), context_length, fitness
        self.url = f"http://127.0.0.1:{self.port}"
        self.pause_at = self.status = None
        self.requests, self.open, self.checks = [], set(), 0
        self.exits = contextlib.AsyncExitStack()

    async def start(self) -> None:
        await self.exits.enter_async_context(served(self.answer, self.port))

    async def die(self) -> None:
        for transport in self.open:
            transport.abort()
        await self.exits.aclose()

    async def answer(self, request):
        if request.path != "/v1/completions":
            return web.json_response({"data": [{"id": "m", "max_model_len": self.context_length}]})
        self.requests.append(body := await request.json())
        if status := self.status:
            self.status = None
            return web.Response(status=status, text="no")
        await (response := web.StreamResponse()).prepare(request)
        self.open.add(transport := request.transport)
        try:
            for length in range(len(body["prompt"]), len(body["prompt"]) + body["max_tokens"]):
                await until(lambda: self.pause_at not in (length, "always"))  # noqa: B023
                await response.write(b": keep-alive\n\ndata: " + event(length) + b"\n\n")
        finally:
            self.open.discard(transport)
        return response


async def until(condition) -> None:
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def grant_of(peer, slots: int) -> Grant:
    while (grant := await peer.next(Grant)).slots != slots:
        pass
    return grant


@pytest.fixture
async def link(tmp_path, monkeypatch):
    """Links to a miner in front of some servers, and then starts them."""
    monkeypatch.setattr(backend, "POLL_SECONDS", 0.01)
    registry = FileRegistry(tmp_path / "registry.toml")
    registry.write(Members(validators=(Member(name="v", address=VALIDATOR.address),)))

    async def link(*servers):
        async def check(client):
            server = next(each for each in servers if each.url == client.url)
            server.checks += 1
            return server.fitness

        settings = MinerSettings(engine_url=[each.url for each in servers], slots=4)
        engine = VllmEngine(RELEASE, VOCABULARY, settings, check)
        miner = Miner(engine, identity=MINER, release=RELEASE, registry=registry)
        for server in servers:
            exits.push_async_callback(server.die)
        await exits.enter_async_context(miner)
        peer = await exits.enter_async_context(dial(miner.url))
        assert (await peer.shake_hands(VALIDATOR, MINER.address)).slots == 0
        for server in servers:
            await server.start()
        peer.grant, peer.miner = await grant_of(peer, 4 * len(servers)), miner
        return peer

    async with contextlib.AsyncExitStack() as exits:
        yield link


def test_no_sampling_field_is_left_to_the_servers_defaults():
    body = completions.request(job(resumed=[9, 9], stop_token_ids=(7,)), RELEASE)
    assert {field.name for field in msgspec.structs.fields(Sampling)} - body.keys() <= {"grammar"}
    assert (body["prompt"], body["max_tokens"]) == ([5, 6, 7, 9, 9], 6)
    assert (body["ignore_eos"], body["stop_token_ids"]) == (True, [0, 7])


def test_a_real_servers_tokens_keep_their_logprobs_and_are_spelled_by_the_vocabulary(vocabulary):
    unlisted = 0
    for exchange in exchanges("honest"):
        if exchange["path"] != "/v1/completions":
            continue
        asked = job(exchange["request"]["prompt"])
        for data in exchange["response"].replace("data: ", "").split("\n\n")[:-2]:
            [choice] = json.loads(data)["choices"]
            tokens = completions.tokens_of(data.encode(), asked, vocabulary.spellings)
            assert [token.id for token in tokens] == choice["token_ids"]
            for token, listed in zip(tokens, choice["logprobs"]["top_logprobs"], strict=True):
                [(logprob, ids, logprobs)] = evidence.unpack(token.evidence).tolist()
                assert token.spelling == vocabulary.spellings[token.id]
                assert logprob == listed[f"token_id:{token.id}"]
                assert [*logprobs] == sorted(listed.values(), reverse=True)[:20]
                assert [*logprobs] == [listed[f"token_id:{each}"] for each in ids]
                unlisted += token.id not in ids
    assert unlisted, "the recording should hold a token drawn from outside the top 20"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"choices": [{"text": "no ids"}]}', "lacks token ids"),
        (b'{"error": {"message": "EngineCore died"}}', "EngineCore died"),
        (event(5, token_ids=[5, 6]), "lacks token ids"),
        (event(5, token_ids=[256]), "outside the release's vocabulary"),
        (event(5, prompt_token_ids=[1, 5, 6, 7]), "another prompt"),
        (event(5).replace(b"token_id:", b"word"), "lacks token ids"),
        (event(5).replace(b'"token_id:6": -2.0, ', b""), "19 logprobs"),
    ],
)
def test_a_reply_that_could_not_be_audited_is_an_error(data, cause):
    with pytest.raises(EngineError, match=cause):
        completions.tokens_of(data, job(), VOCABULARY.spellings)


async def test_a_huge_prompt_is_echoed_and_a_reply_that_stops_short_is_an_error(monkeypatch):
    asked = job([200] * 90_000)

    async def answer(request):
        assert request.headers["Authorization"] == "Bearer secret"
        await request.content.read()
        data = event(9, prompt_token_ids=asked.prompt_ids)
        return web.Response(body=b"data: " + data + b"\n\ndata: [DONE]\n\n")

    monkeypatch.setenv("VLLM_API_KEY", "secret")
    async with served(answer) as url:
        server = Server(url, RELEASE, VOCABULARY)
        tokens = server.generate(asked)
        assert (await anext(tokens)).id == 9
        with pytest.raises(EngineError, match="after 1 of 8"):
            await anext(tokens)
        await server.close()


async def test_a_grant_promises_only_what_every_server_can_do(link):
    greedy = Counting(500, Fitness(passes=True, summary="greedy only"))
    peer = await link(Counting(), greedy)
    assert peer.grant == Grant(8, 500, seeded=False, resumes=False, constrains=False)
    await greedy.die()
    assert await grant_of(peer, 4) == Grant(4, 1000, seeded=True, resumes=False)


async def test_a_stop_id_ends_the_job_even_if_the_server_runs_on(link):
    peer = await link(Counting())
    await peer.send(Generate(1, job(stop_token_ids=(5,))))
    work = await peer.ended(1)
    assert (work.ids, work.end.cause) == ([3, 4, 5], Cause.DONE)


async def test_a_cancel_closes_the_request(link):
    peer = await link(server := Counting())
    server.pause_at = 4
    await peer.send(Generate(1, job()))
    await peer.next(Step)
    await peer.send(Cancel(1))
    assert (await peer.ended(1)).end.cause is Cause.DONE
    await until(lambda: not server.open)


async def test_slots_are_withdrawn_before_a_dead_servers_jobs_end_and_return_after_a_check(link):
    peer = await link(server := Counting())
    server.pause_at = 4
    await peer.send(Generate(1, job()))
    await peer.next(Step)
    await server.die()
    assert (await peer.next(Grant | End)) == Grant(0, 1000, resumes=False)
    assert (await peer.ended(1)).end.cause is Cause.FAILED
    await asyncio.sleep(0.05)
    await server.start()
    await grant_of(peer, 4)
    assert server.checks == 2


async def test_a_server_that_comes_back_unfit_gets_no_slots_and_the_status_says_why(link):
    peer = await link(server := Counting())
    await server.die()
    await grant_of(peer, 0)
    server.fitness = Fitness(passes=False, summary="would fail: FP8")
    await server.start()
    await until(lambda: peer.miner.engine_notes == [f"{server.url}: would fail: FP8"])
    await asyncio.sleep(0.05)
    assert (peer.miner.engine.capacity.slots, server.checks) == (0, 2)


@pytest.mark.parametrize("penalty", [0, 1])
async def test_another_server_goes_on_with_a_job_unless_it_would_lose_the_penalties(link, penalty):
    peer = await link(*(servers := [Counting(), Counting()]))
    servers[0].pause_at = servers[1].pause_at = 5
    await peer.send(Generate(1, job(presence_penalty=penalty)))
    while len(getattr(peer.work.get(1), "ids", ())) < 2:
        await peer.read()
    spare, first = sorted(servers, key=lambda server: len(server.requests))
    spare.pause_at = None
    await first.die()
    work = await peer.ended(1)
    expected = ([3, 4], Cause.FAILED) if penalty else ([*range(3, 11)], Cause.DONE)
    assert (work.ids, work.end.cause) == expected


async def test_jobs_with_one_prefix_share_a_server_until_it_is_the_busier(link):
    peer = await link(*(servers := [Counting(), Counting()]))
    for stream in range(3):
        await peer.send(Generate(stream, job()))
        await peer.ended(stream)
    assert sorted(len(server.requests) for server in servers) == [0, 3]
    servers[0].pause_at = servers[1].pause_at = 4
    await peer.send(*(Generate(stream, job()) for stream in range(3, 11)))
    await until(lambda: [len(server.open) for server in servers] == [4, 4])


async def test_a_rejected_job_leaves_the_server_on_offer(link):
    peer = await link(server := Counting())
    server.status = 400
    await peer.send(Generate(1, job()))
    assert "answered 400" in (await peer.next(Grant | End)).detail


async def test_a_server_that_fails_one_job_is_offered_again_once_it_makes_a_token(link):
    peer = await link(server := Counting())
    server.status = 500
    await peer.send(Generate(1, job()))
    assert [(await peer.next(Grant)).slots for _ in range(2)] == [0, 4]
    assert server.checks == 1


async def test_a_server_that_hangs_behind_a_healthy_page_is_withdrawn(link, monkeypatch):
    peer = await link(server := Counting())
    monkeypatch.setattr(backend, "SILENT_SECONDS", 0.05)
    server.pause_at = "always"
    await peer.send(Generate(1, job()))
    assert (await peer.next(Grant)).slots == 0
    monkeypatch.setattr(backend, "SILENT_SECONDS", 60)
    server.pause_at = None
    await grant_of(peer, 4)


@pytest.mark.parametrize(("properties", "outgrown"), [(600, True), (6, False)])
async def test_grammar_that_outgrows_the_servers_parser_ends_the_turn(
    release, vocabulary, properties, outgrown
):
    lark = Lark(Grammars(vocabulary.tokenizer_json, release))
    wide = {"type": "object", "properties": {f"p{n}": {} for n in range(properties)}}
    grammar = lark.grammar(lark.json({"type": "array", "items": wide}))
    bracket = vocabulary.spellings.index(b"[")

    async def fail_after_a_token(request):
        assert (await request.json())["structured_outputs"] == {"grammar": grammar}
        error = b'data: {"error": {"message": "Internal server error"}}\n\n'
        return web.Response(body=b"data: " + event(bracket) + b"\n\n" + error)

    async with served(fail_after_a_token) as url:
        server, sent = Server(url, release, vocabulary), []
        with contextlib.nullcontext() if outgrown else pytest.raises(EngineError):
            async for token in server.generate(job([5], max_tokens=9, grammar=grammar)):
                sent.append(token.id)
        await server.close()
    assert sent == [bracket, *[release.grammar_end_id] * outgrown]

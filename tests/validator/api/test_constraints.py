"""Which grammars a request gets, what they allow, and what a caller hears if one is not kept."""

import itertools
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest

from spellproof.protocol.grammar import barred
from spellproof.validator import agents
from spellproof.validator.api import limits
from spellproof.validator.api.plan import plan_chat
from spellproof.validator.api.pool import Pool
from spellproof.validator.probes import ProbeMaker
from spellproof.validator.service import Delivery
from tests.validator.api.dialects import tool
from tests.validator.api.fake import CHAT, COMPLETIONS, HELLO, events, running, say, token

SCALE = tool("scale", by={"type": "integer"})
LAMP = tool("lamp", room={"type": "string"})
CALL = '<tool_call>\n{"name": "scale", "arguments": {"by": 3}}\n</tool_call>'
XML = "<tool_call>\n<function=scale>\n<parameter=by>\n3\n</parameter>\n</function>\n</tool_call>"
BARE = '{"name": "scale", "parameters": {"by": 3}}'
ANY_OBJECT = {"response_format": {"type": "json_object"}}
REQUIRED = {"tools": [SCALE, LAMP], "tool_choice": "required"}
STRICT = {"tools": [tool("scale", strict=True, by={"type": "integer"}), LAMP]}


def shaped(schema) -> dict:
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    }


def cursor_for(model, fields):
    plan = plan_chat(json.dumps({"messages": HELLO} | fields).encode(), lambda _: model)
    return model.grammars.cursor(plan.choices[0].sampling.grammar, strict=True)


def tokens_of(model, ids):
    return [token(model.vocabulary.spellings[i], i) for i in ids]


@pytest.mark.parametrize(
    ("name", "fields", "allowed", "barred"),
    [
        (
            "hermes",
            ANY_OBJECT,
            ['{"a": [1,2], "b":{}}'],
            ["[]", '{"a": 1} ', '{"a":  1}', "{\n}", "{"],
        ),
        ("hermes", shaped({"x-guidance": {"whitespace_flexible": True}}), ["[1]"], ["[ 1]"]),
        ("hermes", REQUIRED, [CALL, f"{CALL}\n{CALL}"], ["Hi", CALL.replace("3", '"3"'), ""]),
        ("hermes", REQUIRED | {"parallel_tool_calls": False}, [CALL], [f"{CALL}\n{CALL}"]),
        ("hermes", REQUIRED | {"tool_choice": LAMP}, [], [CALL]),
        ("hermes", {"tools": [SCALE]} | ANY_OBJECT, [CALL, "{}"], ["Hi"]),
        ("hermes", STRICT, ["Hi <tool", f"So:\n{CALL}\n{CALL} ok"], [CALL.replace("3", "[]")]),
        ("qwen3-coder", REQUIRED, [XML], [XML.replace("3", "three"), XML.replace("by", "to")]),
        ("qwen3-coder", STRICT, [XML, XML.replace("scale", "lamp"), "Hi"], [XML.replace("3", "a")]),
        ("llama3", REQUIRED, [BARE], [BARE.replace("3", "[]"), "Hi"]),
        ("llama3", STRICT, [BARE, "Hi {"], [BARE.replace("3", "[]")]),
        (
            "thinker",
            ANY_OBJECT,
            ["{}", "<think>a {\n</think>\n\n{}"],
            ["<think>a</think>b", "<think>a"],
        ),
        ("opener", REQUIRED, [f"Hm.</think>{CALL}"], [CALL, "Hm.</think>\n\n\n"]),
    ],
)
def test_grammar_allows_what_the_request_asks_for_and_no_more(
    dialects, name, fields, allowed, barred
):
    model = dialects(name)
    for text in (*allowed, *barred):
        ids = [*model.prompter.text(text), model.release.grammar_end_id]
        assert (len(cursor_for(model, fields).follow(ids)) == len(ids)) == (text in allowed), text


@pytest.mark.parametrize("name", ["hermes", "qwen3-coder", "llama3", "opener"])
async def test_whatever_a_forced_grammar_allows_is_read_as_a_call_of_the_right_types(
    dialects, name
):
    model, rng = dialects(name), random.Random(name)
    kinds = {"string": str, "integer": int, "number": int | float, "boolean": bool}
    closers = [model.prompter.text(text) for text in ('"', "\n</parameter>", "</think>", "}", ",")]
    async with running(model) as api:
        for _ in range(5):
            fields = {
                "tools": agents.tools(rng)[:1],
                "tool_choice": "required",
                "parallel_tool_calls": False,
            }
            cursor, ids = cursor_for(model, fields), []
            while ids[-1:] != [model.release.grammar_end_id]:
                anything = np.flatnonzero(~barred([cursor.mask], model.release.vocab_size))
                step = rng.choice([[int(rng.choice(anything))], rng.choice(closers)])
                ids += step[: len(cursor.follow(step))]
            api.service.script = say(*tokens_of(model, ids[:-1]))
            message = (await (await api.post(**fields)).json())["choices"][0]["message"]
            [call], schema = message["tool_calls"], fields["tools"][0]["function"]["parameters"]
            arguments = json.loads(call["function"]["arguments"])
            assert {*schema["required"]} <= arguments.keys() <= schema["properties"].keys()
            for key, value in arguments.items():
                wanted = schema["properties"][key]
                assert isinstance(value, kinds.get(wanted.get("type"), str | None))
                assert value in wanted.get("enum", [value])


def chain(length: int) -> dict:
    links = {f"{n}": {"allOf": [{"$ref": f"#/$defs/{n + 1}"}], "minimum": 0} for n in range(length)}
    return {"$defs": links | {f"{length}": {}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "text"}, "text"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"description": "a" * limits.MAX_GRAMMAR_CHARS}, "over the limit"),
        ({"type": "object", "properties": {f"p{n}": {} for n in range(600)}}, "too complex"),
        ({"type": "array", "minItems": 10**9}, ""),
        (chain(3000), ""),
    ],
    ids=["keyword", "type", "reference", "empty", "large", "wide", "slow", "deep"],
)
async def test_schema_that_cannot_be_enforced_is_a_400_and_reaches_no_miner(api, schema, cause):
    response = await api.post(**shaped(schema))
    error = (await response.json())["error"]
    assert (response.status, error["code"], error["param"]) == (
        400,
        "unsupported_schema",
        "response_format",
    )
    assert cause in error["message"]
    assert api.service.orders == []


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_constrained_reply_is_the_same_streamed_and_plain(api, model, path):
    api.service.script = say(*tokens_of(model, model.prompter.text('{"a": "清"}')))
    [heard] = await api.hear(path, **ANY_OBJECT)
    assert (heard.text, heard.finish) == ('{"a": "清"}', "stop")


@pytest.mark.parametrize(("seconds_a_step", "shared_steps"), [(0.0001, 9), (0.008, 2)])
async def test_a_costly_grammar_stops_sharing_a_thread(
    api, model, monkeypatch, seconds_a_step, shared_steps
):
    clock = SimpleNamespace(thread_time=itertools.count(step=seconds_a_step).__next__)
    monkeypatch.setattr("spellproof.validator.api.warden.time", clock)
    shared, together = [], Pool.together
    monkeypatch.setattr(Pool, "together", lambda *call: shared.append(call) or together(*call))
    ids = model.prompter.text('{"a": "' + " word" * 20)[:10]
    deliveries = [Delivery(0, [each], None) for each in tokens_of(model, ids)]
    api.service.script = [*deliveries[:-1], deliveries[-1]._replace(finish="length")]
    assert (await api.post(**ANY_OBJECT)).status == 200
    assert len(shared) == shared_steps


async def test_token_that_the_grammar_bars_reaches_no_caller(api, model):
    good = model.prompter.text('{"a": 1')
    api.service.script = say(*tokens_of(model, good + model.prompter.text(" or so")))
    *chunks, last = await events(await api.post(**ANY_OBJECT, stream=True))
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == '{"a": 1'
    assert (last["error"]["code"], api.service.disputes) == ("schema_violated", [(0, len(good))])


async def test_grammar_given_up_in_mid_reply_is_the_callers_error_and_no_dispute(api, model):
    api.service.script = say(*tokens_of(model, model.prompter.text('"hello there my friend')))
    response = await api.post(**shaped({"type": "string", "pattern": "[a-m].{40}[n-z]$"}))
    assert (response.status, (await response.json())["error"]["code"]) == (
        400,
        "unsupported_schema",
    )
    assert (len(api.service.stops), api.service.disputes) == (1, [])


@pytest.mark.parametrize("constrains", [True, False])
def test_some_probes_carry_grammars_where_the_miner_takes_them(dialects, constrains):
    model = dialects("hermes")
    maker = ProbeMaker(model.prompter, model.release, random.Random(0), model)
    probes = [
        maker.make(short=True, context_length=1024, seeded=True, constrains=constrains)
        for _ in range(100)
    ]
    grammars = [sampling.grammar for _, sampling in probes if sampling.grammar]
    assert {"tool_call" in each for each in grammars} == ({True, False} if constrains else set())
    assert len(grammars) < 35
    assert not any(model.grammars.cursor(each, strict=True).failure for each in grammars)

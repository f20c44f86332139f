"""What a request asks of the network, and which requests never reach it."""

import asyncio
import gzip
import io
import json
import threading
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spellproof.protocol import messages
from spellproof.protocol.faults import CallerError
from spellproof.protocol.job import Job
from spellproof.protocol.sampling import UNSEEDED, Sampling
from spellproof.validator.api import limits, plan
from spellproof.validator.api.messages import ChatMessage
from spellproof.validator.api.unsupported import HARMLESS_VALUES
from spellproof.validator.text.dialect import Dialect
from tests.validator.api.fake import CHAT, COMPLETIONS, HELLO, KEY_ID, running

CONTEXT = 8192
VOCABULARY = 49152
FIELDS = [*plan.Options.__struct_fields__, *Sampling.__struct_fields__, "logprobs", "top_logprobs"]
TOOLS = [{"type": "function", "function": {"name": "roll", "parameters": {}}}]


def user(content):
    return [{"role": "user", "content": content}]


def calling(arguments, times):
    call = {"function": {"name": "scale", "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call] * times}]


async def refusal(api, response, status=400):
    error = (await response.json())["error"]
    assert (response.status, api.service.orders) == (status, []), error
    assert error.keys() == {"message", "type", "param", "code"}
    return error


async def prompt_ids(api, **fields):
    return (await api.order(**fields)).choices[0].prompt_ids


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_every_sampling_setting_reaches_the_miner(api, path):
    asked = {"max_tokens": 9, "temperature": 0.9, "seed": 0, "top_k": 5, "top_p": 0.5, "min_p": 0.1}
    asked |= {"presence_penalty": -1, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
    asked |= {"logit_bias": {7: -100}, "stop_token_ids": (8,)}
    assert asked.keys() == {*Sampling.__struct_fields__} - {"grammar"}
    order = await api.order(path, **asked, audit_first=True)
    assert order.choices[0].sampling == Sampling(**asked)
    assert (order.key, order.audit_first) == (KEY_ID, True)


async def test_choices_have_consecutive_seeds_and_share_one_billed_prompt(api):
    order = await api.order(n=3, seed=2**63 - 2)
    assert [choice.sampling.seed for choice in order.choices] == [2**63 - 2, 2**63 - 1, -(2**63)]
    assert order.prompt_tokens == len(order.choices[0].prompt_ids)


@pytest.mark.parametrize("seed", [None, -1])
async def test_every_choice_without_a_seed_gets_a_fresh_one(api, seed):
    orders = [await api.order(n=2, seed=seed) for _ in range(2)]
    assert len({choice.sampling.seed for order in orders for choice in order.choices}) == 4


async def test_top_p_of_zero_keeps_the_best_token(api):
    sampling = (await api.order(top_p=0)).choices[0].sampling
    assert (sampling.top_k, sampling.top_p) == (1, 1)


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({}, CONTEXT - 3),
        ({"max_tokens": 10**30}, CONTEXT - 3),
        ({"max_tokens": 5}, 5),
        ({"max_tokens": 5.0}, 5),
        ({"max_tokens": 5, "max_completion_tokens": 7}, 7),
    ],
)
async def test_token_limit_is_clamped_to_the_room_left(api, fields, tokens):
    order = await api.order(COMPLETIONS, prompt=[5, 6, 7], **fields)
    assert order.choices[0].sampling.max_tokens == tokens


async def test_prompt_must_leave_room_for_one_token(api):
    error = await refusal(api, await api.post(COMPLETIONS, prompt=[5] * CONTEXT, stream=True))
    assert error["code"] == "context_length_exceeded"
    assert f"maximum context length is {CONTEXT} tokens" in error["message"]
    assert "prompt is too long" in error["message"]
    order = await api.order(COMPLETIONS, prompt=[5] * (CONTEXT - 1))
    assert order.choices[0].sampling.max_tokens == 1


@pytest.mark.parametrize("prompt", [["Hello", "a b"], [[19556], [81, 278]]])
async def test_batch_is_the_choices_of_each_prompt_in_turn(api, prompt):
    order = await api.order(COMPLETIONS, prompt=prompt, n=2, seed=4)
    choices = [(choice.prompt_ids, choice.sampling.seed) for choice in order.choices]
    assert choices == [([19556], 4), ([19556], 5), ([81, 278], 4), ([81, 278], 5)]
    assert order.prompt_tokens == 3


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (user([{"type": "text", "text": "List two metals."}]), user("List two metals.")),
        (user([{"type": "text", "text": "a", "cache_control": {}}, "b"]), user("a\nb")),
        ([{"role": "user", "content": "a", "row_id": 12, "name": None}], user("a")),
        ([{"role": "developer", "content": "a"}], [{"role": "system", "content": "a"}]),
        ([{"role": "function", "content": None}], [{"role": "tool", "content": ""}]),
        (
            [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}],
            [{"role": "assistant", "content": "No."}],
        ),
    ],
)
async def test_each_form_of_a_message_gives_the_plain_forms_prompt(api, model, sent, meant):
    assert await prompt_ids(api, messages=sent) == model.prompter.chat(meant)


async def test_null_and_unknown_fields_act_as_absent(api):
    nulls = dict.fromkeys([*FIELDS, *HARMLESS_VALUES]) | {"client_tag": "demo", "seed": 1}
    assert (await api.order(**nulls)).choices == (await api.order(seed=1)).choices


async def test_tool_history_renders_with_no_none_or_null(api, vocabulary):
    call = {"id": "c1", "type": "function", "function": {"name": "roll", "arguments": "{}"}}
    history = [
        *user("Roll."),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "4"},
    ]
    ids = await prompt_ids(api, messages=history, stop=None, tool_choice=None)
    assert b"assistant\n<|im_end|>\n<|im_start|>tool\n4" in b"".join(
        vocabulary.spellings[i] for i in ids
    )


@pytest.mark.parametrize(("sent", "given"), [('{"by": 3}', {"by": 3}), ("", {}), ('{"b', '{"b')])
def test_templates_get_tool_arguments_as_an_object_where_they_are_one(sent, given):
    [message] = msgspec.convert(calling(sent, 1), list[ChatMessage])
    assert message.for_template("", Dialect())["tool_calls"][0]["function"]["arguments"] == given


async def test_values_that_ask_for_nothing_are_accepted(api):
    defaults = {name: values[0] for name, values in HARMLESS_VALUES.items() if values}
    await api.order(**defaults, stop=[], logit_bias={}, logprobs=False, top_logprobs=0, best_of=1)
    await api.order(tools=TOOLS, tool_choice="none")
    await api.order(COMPLETIONS, logprobs=False, echo=False)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"tools": TOOLS}),
        (COMPLETIONS, {"tools": TOOLS}),
        (CHAT, {"functions": [{"name": "roll"}]}),
        (CHAT, {"grammar": 'start: "a"'}),
        (CHAT, {"reasoning_effort": "high"}),
        (CHAT, {"ignore_eos": True}),
        (CHAT, {"echo": True}),
        (COMPLETIONS, {"suffix": "end"}),
        (COMPLETIONS, {"best_of": 3}),
        (COMPLETIONS, {"echo": True, "logprobs": 0}),
    ],
)
async def test_field_that_we_cannot_honour_is_refused_by_name(api, path, fields):
    error = await refusal(api, await api.post(path, **fields))
    assert (error["code"], error["param"]) == ("unsupported_parameter", next(iter(fields)))
    assert error["param"] in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"top_p": 7}, "top_p"),
        ({"top_p": False}, "top_p"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"seed": 2**63}, "seed"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 5.5}, "max_tokens"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"n": limits.MAX_CHOICES + 1}, "n"),
        ({"stop": ["a"] * (limits.MAX_STOPS + 1)}, "stop"),
        ({"stop": ["a", "b" * (limits.MAX_STOP_CHARS + 1)]}, "stop[1]"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias"),
        ({"logit_bias": {VOCABULARY: 1}}, "logit_bias"),
        ({"logit_bias": dict.fromkeys(range(limits.MAX_LOGIT_BIASES + 1), 1)}, "logit_bias"),
        ({"stop_token_ids": [VOCABULARY]}, "stop_token_ids"),
        ({"stop_token_ids": [5] * (limits.MAX_STOP_IDS + 1)}, "stop_token_ids"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"top_logprobs": 1}, "top_logprobs"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": HELLO * (limits.MAX_MESSAGES + 1)}, "messages"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        ({"messages": [*HELLO, {"role": "user"}]}, "messages[1].content"),
        ({"messages": user([{"type": "image_url"}])}, "messages[0].content[0].type"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0].text"),
        ({"messages": calling("{}", limits.MAX_TOOL_CALLS + 1)}, "messages"),
        ({"messages": calling("0," * (limits.MAX_JSON_VALUES // 2), 3)}, "messages"),
        ({"messages": calling("[]" * limits.MAX_JSON_CONTAINERS, 3)}, "messages"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": "a" + "\x04" * 200_000, "echo": True, "n": 128}, "echo"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [VOCABULARY]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": ["a", "b"], "n": limits.MAX_CHOICES}, "prompt"),
    ],
)
async def test_bad_value_is_a_400_that_names_it_before_any_event(api, fields, param):
    path = COMPLETIONS if "prompt" in fields else CHAT
    error = await refusal(api, await api.post(path, stream=True, **fields))
    assert (error["type"], error["param"]) == ("invalid_request_error", param)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud83e cut in two"}]}', "surrogate"),
        (b'{"messages": [{"role": "user", "content": "cut in two \\ud83e"}]}', "surrogate"),
        (b'{"messages": [{"role": "user", "content": "\\udd8a"}]}', "surrogate"),
        (b"[]", "must be a JSON object"),
        ('{"prompt": "é"}'.encode("cp1252"), "not UTF-8 (byte 12)"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b"[" * 100_000, "64 levels"),
        (b'{"a":"\\\\","b":' + b"[" * 64 + b"]" * 64 + b"}", "64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_body_that_cannot_be_read_is_refused_with_the_cause(api, body, cause):
    error = await refusal(api, await api.http.post(CHAT, data=body))
    assert cause in error["message"]


async def test_brackets_in_strings_are_not_nesting(api):
    deepest = json.loads("[" * 63 + "]" * 63)
    await api.order(messages=user('\\"[{' * 100), extra=deepest)


async def test_byte_order_mark_compression_and_a_wrong_content_type_change_nothing(api):
    body = json.dumps({"messages": user("é")}, ensure_ascii=False).encode("utf-8-sig")
    headers = {"Content-Encoding": "gzip", "Content-Type": "application/x-www-form-urlencoded"}
    response = await api.http.post(CHAT, data=gzip.compress(body), headers=headers)
    assert response.status == 200
    assert api.service.orders[0].choices[0].prompt_ids == await prompt_ids(api, messages=user("é"))


async def test_body_that_is_not_in_its_stated_encoding_is_refused(api):
    response = await api.http.post(CHAT, data=b"{} plain", headers={"Content-Encoding": "gzip"})
    assert "Content-Encoding" in (await refusal(api, response))["message"]


@pytest.mark.parametrize("form", ["stated", "compressed", "many values"])
async def test_oversized_body_is_a_413(api, form):
    body, headers = b" " * (limits.MAX_BODY_BYTES + 1), {}
    if form == "compressed":
        body, headers = gzip.compress(body, 1), {"Content-Encoding": "gzip"}
    elif form == "many values":
        body = b"[" + b"0," * limits.MAX_JSON_VALUES + b"0]"
    response = await api.http.post(CHAT, data=io.BytesIO(body), headers=headers)
    assert (await refusal(api, response, 413))["code"] == "request_too_large"


async def test_body_of_very_many_tiny_arrays_is_refused_unbuilt(api):
    response = await api.post(junk=[[]] * limits.MAX_JSON_CONTAINERS)
    assert "arrays and objects" in (await refusal(api, response, 413))["message"]


@pytest.mark.parametrize("held", [{}, {"stream": True, "audit_first": True}])
async def test_reply_that_is_held_whole_has_a_limit_on_its_logprobs(api, held):
    asked = {"n": 100, "logprobs": True, "top_logprobs": 19}
    error = await refusal(api, await api.post(**asked, **held, max_tokens=501))
    assert error["param"] == "max_tokens"
    assert (await api.order(**asked, **held)).choices[0].sampling.max_tokens == 500
    await api.order(**asked, stream=True, max_tokens=501)


async def test_body_that_never_arrives_is_a_408(api, monkeypatch):
    monkeypatch.setattr("spellproof.validator.api.body.BODY_SECONDS", 0.01)

    async def stalled():
        yield b"{"
        await api.service.entered.wait()

    await refusal(api, await api.http.post(CHAT, data=stalled()), 408)


async def test_others_are_served_while_a_long_prompt_is_tokenized(model):
    started, finished = threading.Event(), threading.Event()

    class SlowOnText:
        chat, dialect, template = model.prompter.chat, model.prompter.dialect, None

        def text(self, _):
            started.set()
            assert finished.wait(5)
            return [5]

    async with running(replace(model, prompter=SlowOnText())) as api:
        long = asyncio.create_task(api.order(COMPLETIONS, prompt="a" * 5000))
        await asyncio.to_thread(started.wait)
        await api.order(messages=user("a " * 2000))
        finished.set()
        await long


edges = st.sampled_from([0, 1, -1, 2, 0.5, 1e-320, 1e308, VOCABULARY, 2**32, 2**63, -(2**63) - 1])
values = st.recursive(
    edges | st.none() | st.booleans() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(edges.map(str), inner, max_size=2),
    max_leaves=3,
)
fuzzed_messages = st.lists(
    st.dictionaries(st.sampled_from(ChatMessage.__struct_fields__), values, max_size=2).map(
        lambda fields: HELLO[0] | fields
    ),
    max_size=2,
)


@settings(max_examples=500)
@given(
    st.sampled_from([plan.plan_chat, plan.plan_completion]),
    st.dictionaries(st.sampled_from([*FIELDS, "prompt", "echo", "tools"]), values, max_size=2),
    st.just(HELLO) | fuzzed_messages,
)
def test_any_request_is_refused_or_is_a_job_that_a_miner_accepts(model, planner, fields, chat):
    body = json.dumps({"messages": chat, "prompt": "a"} | fields).encode()
    try:
        planned = planner(body, lambda _: model)
    except CallerError:
        return
    for ids, sampling in planned.choices:
        sent = messages.Generate(0, Job(id="a", prompt_ids=ids, sampling=sampling))
        assert messages.decode_from_validator(messages.encode(sent)) == sent
        assert sent.job.span <= CONTEXT
        assert max(*ids, *sampling.logit_bias, *sampling.stop_token_ids, 0) < VOCABULARY
        assert sampling.seed != UNSEEDED

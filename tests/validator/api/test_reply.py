"""What callers read. `api.hear` also checks that the streamed and the plain reply agree."""

from dataclasses import replace

import msgspec
import pytest

from spellproof.protocol import evidence
from spellproof.validator.service import Delivery
from tests.validator.api.fake import (
    CHAT,
    COMPLETIONS,
    END,
    HELLO,
    events,
    running,
    say,
    token,
)

both_endpoints = pytest.mark.parametrize("path", [CHAT, COMPLETIONS])


@pytest.fixture
def real(vocabulary):
    return lambda *ids: [token(vocabulary.spellings[i], i) for i in ids]


@pytest.fixture
def euro(vocabulary, real):
    return real(*(vocabulary.spellings.index(bytes([byte])) for byte in "€".encode()))


@both_endpoints
async def test_characters_split_across_real_tokens_arrive_whole(api, real, path):
    ceiling = real(173, 230, 226, 93, 31, 34, 173, 230, 227)
    api.service.script = say("between **", *ceiling, "** and **m** children")
    [heard] = await api.hear(path)
    assert heard.text == "between **⌈m/2⌉** and **m** children"
    assert heard.deltas[1:6] == ["⌈", "m", "/", "2", "⌉"]


@both_endpoints
async def test_usage_counts_tokens_and_not_deltas(api, path):
    api.service.script = say(b"ok ", b"\xf0\x9f", b"\xa6\x8a")
    [heard] = await api.hear(path)
    prompt = len(api.service.orders[-1].choices[0].prompt_ids)
    assert heard.deltas == ["ok ", "🦊"]
    assert heard.usage == {
        "prompt_tokens": prompt,
        "completion_tokens": 4,
        "total_tokens": prompt + 4,
    }


@both_endpoints
async def test_text_that_looks_like_framing_stays_text(model, path):
    pieces = ['"}', "\n\ndata: [DONE]\n\n", "\\", "%s", "\r\x00\x85\u2028", "\ufffd", "{0}"]
    async with running(replace(model, name='a "%s" {model}')) as api:
        api.service.script = say(*pieces)
        [heard] = await api.hear(path)
    assert heard.deltas == pieces


@both_endpoints
@pytest.mark.parametrize(("include", "text"), [(False, "ข้อ ๑ ถูก ข้อ "), (True, "ข้อ ๑ ถูก ข้อ ๒")])
async def test_stop_split_inside_a_character_leaves_no_trace(api, real, path, include, text):
    api.service.script = say("ข้อ ๑ ถูก ข้อ ", *real(31933, 236), " more")
    [heard] = await api.hear(path, stop="๒", include_stop_str_in_output=include)
    assert (heard.text, heard.finish, heard.stop_reason) == (text, "stop", "๒")


async def test_stop_cancels_the_miner_before_the_next_delivery(api):
    api.service.script = say("a", " watermelon", " slice")
    [heard] = await api.hear(stop=["term"])
    assert heard.text == "a wa"
    assert (api.service.stops, api.service.delivered) == ([(0, 2)], 2)


@pytest.mark.parametrize("finish", [None, "length"])
async def test_usage_and_logprobs_end_at_the_token_that_completed_the_stop(api, finish):
    api.service.script = [Delivery(0, [token(t) for t in ("oak", ";", "elm", "!")], finish)]
    [heard] = await api.hear(stop=["!", ";"], logprobs=True)
    assert (heard.text, heard.finish, heard.usage["completion_tokens"]) == ("oak", "stop", 2)
    assert [entry["token"] for entry in heard.logprobs["content"]] == ["oak", ";"]
    assert api.service.stops == [(0, 2)]


@both_endpoints
@pytest.mark.parametrize("finish", ["stop", "length"])
async def test_start_of_a_stop_is_released_when_the_reply_ends(api, path, finish):
    api.service.script = say("the", " END", finish=finish)
    [heard] = await api.hear(path, stop=["END OF LIST"])
    assert (heard.text, heard.finish, heard.stop_reason) == ("the END", finish, None)


@pytest.mark.parametrize(("include", "text"), [(False, "one"), (True, "one,")])
async def test_stop_id_is_named_and_left_out_unless_asked_for(api, include, text):
    api.service.script = [Delivery(0, [token("one"), token(",", 28)], "stop")]
    [heard] = await api.hear(stop_token_ids=[28], include_stop_str_in_output=include)
    assert (heard.text, heard.finish, heard.stop_reason) == (text, "stop", 28)


async def test_choice_that_stopped_gets_nothing_more_while_another_runs_on(api):
    short = say("a", "STOP", "b", "c", choice=0, finish="length")
    long = say("w", "x", "y", "z", choice=1, finish="length")
    api.service.script = [each for pair in zip(short, long, strict=True) for each in pair]
    api.service.stop = lambda *_: None  # as if its tokens were already on their way
    first, second = await api.hear(n=2, stop="STOP")
    assert (first.text, first.finish, second.text, second.finish) == ("a", "stop", "wxyz", "length")
    assert first.usage["completion_tokens"] == 6


async def test_logprobs_carry_the_true_bytes_of_part_of_a_character(api, euro):
    api.service.script = say(*euro)
    [heard] = await api.hear(logprobs=True, top_logprobs=1)
    entries = heard.logprobs["content"]
    assert heard.text == "€"
    assert [entry["bytes"] for entry in entries] == [[226], [130], [172]]
    assert entries[0] == {
        "token": "\\xe2",
        "bytes": [226],
        "logprob": -0.5,
        "top_logprobs": [{"token": "\\xe2", "bytes": [226], "logprob": -0.5}],
    }


async def test_logprobs_of_held_text_are_neither_lost_nor_repeated(api):
    pieces = ["<tool", "_call>", "{}", "</tool", "_ca"]
    api.service.script = say(*pieces)
    [heard] = await api.hear(logprobs=True, stop=["<tool_call>!", "</tool_call>"])
    assert [entry["token"] for entry in heard.logprobs["content"]] == pieces
    assert heard.text == "".join(pieces)


async def test_alternatives_come_best_first_whatever_the_miners_order(api, vocabulary):
    row = evidence.pack([-1.0], [range(100, 120)], [[rank - 20.0 for rank in range(20)]])
    api.service.script = say(msgspec.structs.replace(token("a"), evidence=row))
    [heard] = await api.hear(logprobs=True, top_logprobs=2)
    top = heard.logprobs["content"][0]["top_logprobs"]
    assert [(bytes(each["bytes"]), each["logprob"]) for each in top] == [
        (vocabulary.spellings[119], -1),
        (vocabulary.spellings[118], -2),
    ]


async def test_completion_logprobs_locate_each_token_in_the_text(api, euro):
    api.service.script = say("né", *euro, "!")
    [heard] = await api.hear(COMPLETIONS, logprobs=0)
    names = ["né", "bytes:\\xe2", "bytes:\\x82", "bytes:\\xac", "!"]
    assert heard.logprobs == {
        "tokens": names,
        "token_logprobs": [-0.5] * 5,
        "top_logprobs": [{name: -0.5} for name in names],
        "text_offset": [0, 2, 2, 2, 3],
    }


@pytest.mark.parametrize("prompt", ["Hello", [1, 19556]])
async def test_echo_puts_the_prompt_before_the_completion(api, prompt):
    api.service.script = say(" you")
    [heard] = await api.hear(COMPLETIONS, prompt=prompt, echo=True, stop="ell", logprobs=None)
    assert heard.text == "Hello you"


async def test_text_offsets_do_not_count_a_stripped_space(model):
    spaced = replace(model, vocabulary=replace(model.vocabulary, dummy_prefix=True))
    async with running(spaced) as api:
        api.service.script = say(" Red", " kites")
        [heard] = await api.hear(COMPLETIONS, prompt=[1], logprobs=0)
    assert (heard.text, heard.logprobs["text_offset"]) == ("Red kites", [0, 3])


@pytest.mark.parametrize(("path", "start"), [(CHAT, ""), (COMPLETIONS, " ")])
async def test_dummy_prefix_is_stripped_from_a_turn_but_not_from_a_continuation(model, path, start):
    spaced = replace(model, vocabulary=replace(model.vocabulary, dummy_prefix=True))
    async with running(spaced) as api:
        api.service.script = say(" Red", " kites", " soar")
        [heard] = await api.hear(path)
    assert heard.text == f"{start}Red kites soar"


async def test_stream_ends_with_a_finish_reason_and_then_one_done(api):
    api.service.script = say("yes", finish="length")
    *chunks, done = await events(await api.post(stream=True))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [(choice["delta"], choice["finish_reason"]) for choice in choices] == [
        ({"role": "assistant", "content": ""}, None),
        ({"content": "yes"}, None),
        ({}, "length"),
    ]
    assert done == "[DONE]"
    assert not any("usage" in chunk for chunk in chunks)


async def test_tokens_that_arrive_together_leave_as_one_event(api):
    api.service.script = [Delivery(0, [token("a"), token("b"), END], "stop")]
    [heard] = await api.hear()
    assert heard.deltas == ["ab"]


async def test_running_usage_is_on_every_chunk_if_asked_for(api):
    api.service.script = say("a", "b")
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _ = await events(await api.post(stream=True, stream_options=options))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 1, 2, 3, 3]


async def test_openai_stream_helper_assembles_the_plain_reply_whichever_choice_starts(api, euro):
    api.service.script = [*say("5", *euro, choice=1), *say("free")]
    request = {"model": "org/smol", "messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 20}
    async with api.client(_strict_response_validation=True) as client:
        plain = await client.chat.completions.create(**request)
        options = {"include_usage": True}
        async with client.chat.completions.stream(**request, stream_options=options) as stream:
            streamed = await stream.get_final_completion()
    assert [choice.message.content for choice in streamed.choices] == ["free", "5€"]
    assert [each.logprobs for each in streamed.choices] == [each.logprobs for each in plain.choices]
    assert streamed.usage == plain.usage


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_openai_client_reads_completions(api):
    async with api.client() as client:
        request = {"model": "org/smol", "prompt": ["a", "b"], "logprobs": 2}
        plain = await client.completions.create(**request)
        chunks = [each async for each in await client.completions.create(**request, stream=True)]
    assert [(choice.index, choice.text) for choice in plain.choices] == [(0, "Hi"), (1, "Hi")]
    assert "".join(chunk.choices[0].text for chunk in chunks) == "HiHi"
    assert plain.id == plain._request_id

"""A turn's parts, which must not depend on where its tokens or frames end."""

import json
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spellproof.protocol.job import Token
from spellproof.protocol.lark import Thinking
from spellproof.validator.text.assembler import TextRules
from spellproof.validator.text.formats import FORMATS
from spellproof.validator.text.holdback import Markers
from spellproof.validator.text.tools import Tool
from spellproof.validator.text.turn import HELD_CALL_CHARS, Turn, TurnRules

PARAMETERS = {
    "text": {"type": "string"},
    "by": {"type": "integer"},
    "on": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "at": {"$ref": "#/$defs/Place"},
}
SCHEMA = {"properties": PARAMETERS, "$defs": {"Place": {"type": "array"}}}
TOOLS = {name: Tool(name, SCHEMA, enforced=False) for name in ("lamp", "jot")}
LONG = "rice, " * HELD_CALL_CHARS


class Parts(NamedTuple):
    answer: str = ""
    calls: list[tuple[str, str]] = []  # noqa: RUF012
    reasoning: str = ""
    finish: str = "stop"


def new_turn(form="hermes", thinking=Thinking.MAYBE, stops=(), parallel=True) -> Turn:
    rules = TurnRules(thinking, ("<think>", "</think>"), FORMATS[form], TOOLS, parallel)
    return Turn(TextRules(frozenset(), Markers(stops)), rules)


def feed(turn, *pieces, finish=None) -> str:
    spellings = (each.encode() if isinstance(each, str) else each for each in pieces)
    return turn.feed([Token(9, spelling, b"") for spelling in spellings], finish)


def read_pieces(pieces, finish="stop", **rules) -> Parts:
    turn = new_turn(**rules)
    answer = "".join(feed(turn, piece) for piece in pieces) + feed(turn, finish=finish)
    reasoning, taken = turn.take()
    calls = [
        (first.name, "".join(each.arguments for each in taken if each.number == first.number))
        for first in taken
        if first.name
    ]
    return Parts(answer, calls, reasoning, turn.finish_reason)


def read(text: str, **rules) -> Parts:
    """The parts, which are the same whole, byte by byte, and cut in two anywhere."""
    raw = text.encode()
    whole = read_pieces([raw], **rules)
    assert read_pieces([bytes([byte]) for byte in raw], **rules) == whole
    for cut in range(1, min(len(raw), 300)):
        assert read_pieces([raw[:cut], raw[cut:]], **rules) == whole, cut
    return whole


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def xml(name, **values):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def called(*calls, answer="", reasoning=""):
    return Parts(answer, [*calls], reasoning, "tool_calls")


@pytest.mark.parametrize(
    "arguments",
    [
        "{}",
        '{ "by":3 }',
        '{"text": "清 \\" } </tool_call> \\\\", "at": [{"by": 1e3}]}',
        f'{{"text": "{LONG}"}}',
    ],
    ids=["empty", "spaced", "marks", "long"],
)
def test_arguments_are_the_models_own_characters(arguments):
    text = f"On it.\n\n{hermes('jot', arguments)}\n{hermes('lamp', '{}')}\n"
    assert read(text) == called(("jot", arguments), ("lamp", "{}"), answer="On it.")


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"arguments": {"by": 3}, "name": "lamp"}</tool_call>', '{"by": 3}'),
        ('{"name": "lamp", "arguments": "{\\"by\\": 3}"}</tool_call>', '{"by": 3}'),
        ('{"name": "lamp"}</tool_call>', "{}"),
        ('{"name":"lamp","parameters":{"by":3}}', '{"by":3}'),
    ],
)
def test_loosely_written_call_is_still_a_call(body, arguments):
    assert read(f"<tool_call>{body}") == called(("lamp", arguments))


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", "Write\n<tool_call> and then JSON.\n<tool_"),
        ("hermes", hermes("unknown", "{}")),
        ("hermes", hermes("unknown", f'{{"text": "{LONG}"}}')),
        ("hermes", hermes("lamp", "{by: 3}")),
        ("hermes", hermes("lamp", "[3]")),
        ("hermes", hermes("lamp", '{"by": 3')),
        ("hermes", '<tool_call>{"name": "jot", "arguments": {"text": "never closed'),
        ("hermes", '{"name": "lamp", "arguments": {}}'),
        ("qwen3-coder", xml("unknown", by=3)),
        ("qwen3-coder", "<tool_call>\n<function=lamp>\nand so on\n</function>"),
        ("qwen3-coder", "<tool_call><parameter=by>3</parameter>"),
        ("llama3", '{"name": "lamp"}'),
        ("llama3", ' {"name": "Ada", "parameters": {}} is a record'),
        ("llama3", 'Send {"name": "lamp", "parameters": {}}'),
    ],
    ids=lambda text: text[:48],
)
def test_what_only_looks_like_a_call_stays_content(form, text):
    assert read(text, form=form) == Parts(text)


def test_call_after_a_false_one_and_text_after_a_call_are_kept():
    text = f"<tool_call>{{{hermes('lamp', '{}')}\nDone."
    assert read(text) == called(("lamp", "{}"), answer="<tool_call>{Done.")


def test_llama_calls_stand_bare_at_the_start():
    one = '{"type": "function", "name": "lamp", "parameters": {"by": 1}}'
    two = '{"name": "jot", "parameters": {}}'
    assert read(f"{one}; {two}", form="llama3") == called(("lamp", '{"by": 1}'), ("jot", "{}"))


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "12", "12"),
        ("text", "", ""),
        ("text", '  a "b"\n\n</function> 清\n', '  a "b"\n\n</function> 清\n'),
        ("by", "12", 12),
        ("by", "twelve", "twelve"),
        ("on", "True", True),
        ("note", "null", None),
        ("note", "12", "12"),
        ("at", '[1, "a"]', [1, "a"]),
        ("undeclared", "12", "12"),
    ],
)
def test_xml_values_are_typed_by_the_tools_schema(key, written, value):
    [(name, arguments), second] = read(
        xml("jot", **{key: written}) + xml("lamp"), form="qwen3-coder"
    ).calls
    assert (name, json.loads(arguments), second) == ("jot", {key: value}, ("lamp", "{}"))


@pytest.mark.parametrize(
    ("form", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"name":"jot","arguments":{"text":"buy ri', '{"text":"buy ri'),
        ("llama3", '{"name":"jot","parameters":{"text":"buy ri', '{"text":"buy ri'),
        ("qwen3-coder", "<tool_call><function=jot><parameter=text>\nbuy ri", '{"text": "buy ri'),
    ],
)
def test_call_cut_off_by_the_limit_gets_no_invented_ending(form, text, arguments):
    assert read(text, form=form, finish="length") == Parts("", [("jot", arguments)], "", "length")


@pytest.mark.parametrize(
    ("form", "start"),
    [
        ("hermes", '<tool_call>{"name": "jot", "arguments": {"text": "'),
        ("qwen3-coder", "<tool_call><function=jot><parameter=text>"),
    ],
)
def test_long_arguments_stream_as_they_come(form, start):
    turn = new_turn(form)
    feed(turn, start, LONG)
    assert turn.take()[1][0].name == "jot"
    feed(turn, "beans")
    assert [piece.arguments for piece in turn.take()[1]] == ["beans"]


def test_without_parallel_calls_the_first_ends_the_turn():
    turn = new_turn(parallel=False)
    feed(turn, hermes("lamp", "{}"), hermes("jot", "{}"))
    assert (turn.calls, turn.tokens, turn.cut_short, turn.finish_reason) == (
        1,
        1,
        True,
        "tool_calls",
    )


@pytest.mark.parametrize(
    ("thinking", "text", "parts"),
    [
        (Thinking.MAYBE, "<think>\nadd\n\nthem\n</think>\n\n 12", Parts(" 12", [], "add\n\nthem")),
        (Thinking.YES, "add them</think>12", Parts("12", [], "add them")),
        (Thinking.YES, "<think>add</think>12", Parts("12", [], "add")),
        (Thinking.YES, "add </thi", Parts("", [], "add </thi")),
        (Thinking.YES, "<th", Parts("", [], "<th")),
        (Thinking.MAYBE, "\n<thin", Parts("\n<thin")),
        (Thinking.MAYBE, "Use <think>a</think>", Parts("Use <think>a</think>")),
        (Thinking.NO, "<think>a</think>", Parts("<think>a</think>")),
        (Thinking.YES, hermes("jot", "{}"), Parts("", [], hermes("jot", "{}"))),
        (Thinking.YES, "a</think>" + hermes("jot", "{}"), called(("jot", "{}"), reasoning="a")),
    ],
)
def test_reasoning_is_parted_from_the_answer(thinking, text, parts):
    assert read(text, thinking=thinking) == parts


def test_stops_apply_to_the_answer_alone():
    call = hermes("jot", '{"text": "END"}')
    parts = read(f"<think>END</think>a EN{call}b END c", stops=["END"])
    assert parts == called(("jot", '{"text": "END"}'), answer="a ENb ", reasoning="END")


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "\n", " ", "a", "<", ";", '"', "\\"),
    *('{"name": "jot", "parameters": ', "{", "}", "{}}", "[", '{"arguments": 3, "name": "jot"}'),
    *("<function=jot>", "</function>", "<parameter=by>", "<parameter=text>", "</parameter>"),
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.sampled_from([*FORMATS]))
def test_any_text_gives_whole_calls_or_is_kept_to_the_character(fragments, form):
    text = "".join(fragments)
    parts = read_pieces(fragments, form=form, thinking=Thinking.NO)
    assert parts == read_pieces(text, form=form, thinking=Thinking.NO)
    assert all(isinstance(json.loads(arguments), dict) for _, arguments in parts.calls)
    assert parts.calls or parts.answer == text

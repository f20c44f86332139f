from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spellproof.protocol.job import Token
from spellproof.validator.text.assembler import Assembler, TextRules
from spellproof.validator.text.holdback import HoldBack, Markers

END = Token(2, b"<|im_end|>", b"")


def assembler(*stops, include=False, strip_space=False):
    rules = TextRules(frozenset({END.id}), Markers(stops), include_stop=include)
    return Assembler(rules, strip_space=strip_space)


def tokens(*pieces):
    spellings = (piece.encode() if isinstance(piece, str) else piece for piece in pieces)
    return [each if each is END else Token(9, each, b"") for each in spellings]


def deltas(reply, *pieces):
    return [reply.feed([token]) for token in tokens(*pieces)]


def oracle(data: bytes, stops: list[str], include: bool) -> tuple[str, str | None]:
    text = data.decode("utf-8", "replace")
    for end in range(len(text) + 1):
        if complete := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(complete, key=len)
            return text[: end if include else end - len(stop)], stop
    return text, None


def cut(whole, places):
    edges = [0, *sorted(place % (len(whole) + 1) for place in places), len(whole)]
    return [whole[start:end] for start, end in pairwise(edges)]


# Few letters, so that stops often match, overlap and nearly match.
LETTERS = "aab๒🦊\ufffd"
INVALID = [
    b"\xc0\xaf",
    b"\xc1",
    b"\xf5",
    b"\xff",
    b"\xed\xa0\x80",
    b"\x80",
    b"\xe0\xb9",
    b"\xf0\x9f",
]
texts = st.lists(st.sampled_from(LETTERS)).map("".join)
outputs = st.lists(
    st.one_of(texts.map(str.encode), st.sampled_from(INVALID), st.binary(max_size=3)), max_size=10
).map(b"".join)
stop_lists = st.lists(
    st.lists(st.sampled_from(LETTERS), min_size=1, max_size=4).map("".join), max_size=4
)
places = st.lists(st.integers(0, 200), max_size=20)


@settings(max_examples=600)
@given(outputs, stop_lists, st.booleans(), places, places)
def test_any_bytes_stops_and_framing_give_the_decoded_text_cut_at_the_stop(
    data, stops, include, token_edges, frame_edges
):
    written = tokens(*cut(data, token_edges))
    *frames, last = cut(written, frame_edges)
    streamed, plain = (assembler(*stops, include=include) for _ in range(2))
    joined = "".join([*map(streamed.feed, frames), streamed.feed(last, "length")])
    text, stop = oracle(data, stops, include)
    assert joined == plain.feed(written, "length") == text
    assert (streamed.stop_reason, streamed.finish) == (stop, "stop" if stop else "length")
    assert streamed.tokens == plain.tokens


@settings(max_examples=600)
@given(outputs, stop_lists, st.booleans(), places, places, st.randoms(use_true_random=False))
def test_skimming_first_changes_no_piece(data, stops, strip, token_edges, frame_edges, rng):
    rules = TextRules(frozenset({END.id}), Markers(stops), stop_ids=frozenset({3}))
    spellings = cut(data.replace(b"b", b" b"), token_edges)
    written = [Token(rng.choice([END.id, 3, *[9] * 10]), each, b"") for each in spellings]
    fed, skimmed = (Assembler(rules, strip_space=strip) for _ in range(2))
    for frame in cut(written, frame_edges):
        assert (skimmed.skim(frame) or skimmed.feed(frame)) == fed.feed(frame)
        assert (skimmed.tokens, skimmed.stop_reason) == (fed.tokens, fed.stop_reason)
    assert skimmed.feed([], "length") == fed.feed([], "length")


@pytest.mark.parametrize(
    ("before", "piece", "skimmed"),
    [
        ("So", " ๒", " ๒"),
        ("So", " </", ""),
        ("So", b"\xe0", ""),
        ("So", END, ""),
        ("So <", "/", ""),
        (b"So \xe0", "a", ""),
        ("So </s>", "a", ""),
    ],
)
def test_only_tokens_that_need_no_care_are_skimmed(before, piece, skimmed):
    reply = assembler("</s>")
    reply.feed(tokens(before))
    assert reply.skim(tokens(piece)) == skimmed
    assert reply.tokens == 1 + bool(skimmed)


@settings(max_examples=300)
@given(texts, stop_lists, places)
def test_only_what_could_become_a_character_or_a_stop_is_held(text, stops, edges):
    reply, written, released = assembler(*stops), b"", ""
    for count, token in enumerate(tokens(*cut(text.encode(), edges)), 1):
        written += token.spelling
        released += reply.feed([token])
        whole = written.decode(errors="ignore")
        if any(stop in whole for stop in stops):
            assert (reply.finish, reply.tokens) == ("stop", count)
            break
        starts = [stop[:size] for stop in stops for size in range(len(stop))]
        held = max((start for start in starts if whole.endswith(start)), key=len, default="")
        assert released + held == whole


def test_character_split_across_tokens_is_one_delta():
    assert deltas(assembler(), b"\xe6\xb8", b"\x85") == ["", "清"]


def test_invalid_bytes_are_replaced_at_once_and_do_not_stall_the_stream():
    reply = assembler("Firefox")
    pieces = b"\xe5", b"\xe5", b"\xbf", " use", " the", " Fire", "fox", " now"
    assert deltas(reply, *pieces) == ["", "\ufffd", "", "\ufffd use", " the", " ", "", ""]
    assert (reply.finish, reply.tokens) == ("stop", 7)


@pytest.mark.parametrize("bad", [*INVALID, b"\x80" * 50, b"\xf4\x90\x80\x80", b"\xf0\x9f\xa6" * 5])
def test_no_more_than_three_invalid_bytes_are_ever_held(bad):
    reply, text = assembler(), ""
    for size, byte in enumerate(bad, 1):
        text += reply.feed(tokens(bytes([byte])))
        assert text.startswith(bad[: max(0, size - 3)].decode(errors="replace"))
    assert text + reply.feed([], "length") == bad.decode(errors="replace")


def test_replacement_character_that_the_model_wrote_is_delivered():
    assert deltas(assembler(), b"\xef\xbf", b"\xbd") == ["", "\ufffd"]


def test_held_text_carries_over_a_pause_and_is_not_flushed():
    reply = assembler("</a>", "清!")
    assert deltas(reply, "x</", "b", b"\xe6") == ["x", "</b", ""]
    assert (reply.feed([]), reply.finish) == ("", None)
    assert deltas(reply, b"\xb8\x85", "?") == ["", "清?"]


@pytest.mark.parametrize(
    ("stops", "pieces", "text", "stop"),
    [
        (["</answer>"], ["<", "answer", ">42", "</", "answer", ">"], "<answer>42", "</answer>"),
        (["\nNEXT:"], ["done", "\n", "NE", "XT", ":", " more"], "done", "\nNEXT:"),
        (["!", ";"], ["oak", ";", "elm", "!"], "oak", ";"),
        ([";", "!"], ["oak;elm!"], "oak", ";"),
        (["abcd", "bc"], ["abcd"], "a", "bc"),
        (["c", "abc", "bc"], ["xabc"], "x", "abc"),
        (["aab"], ["a", "a", "a", "b"], "a", "aab"),
        ([""], ["abc"], "abc", None),
    ],
)
def test_first_stop_to_be_complete_wins_and_then_the_longest(stops, pieces, text, stop):
    reply = assembler(*stops)
    assert ("".join(deltas(reply, *pieces)), reply.stop_reason) == (text, stop)


def test_control_tokens_are_dropped_by_id_and_not_by_spelling():
    reply = assembler()
    assert reply.feed(tokens("Nine", ".", "<|im_", "end|>", END), "stop") == "Nine.<|im_end|>"
    assert reply.tokens == 5


@pytest.mark.parametrize(
    ("pieces", "text"),
    [
        ([" ma", b"\xc3", b"\xb1", "ana", "\n"], "mañana\n"),
        ([END, "", " ", " a"], " a"),
        (["  a"], " a"),
        (["a", " b"], "a b"),
    ],
)
def test_at_most_the_first_space_is_stripped(pieces, text):
    assert "".join(deltas(assembler(strip_space=True), *pieces)) == text


def test_text_after_a_marker_is_handed_back_for_other_markers():
    holdback = HoldBack(Markers(["</think>"]))
    assert holdback.feed("add them</thi") == ("add them", "", "")
    assert holdback.feed("nk>Twelve<") == ("", "</think>", "Twelve<")
    assert holdback.flush() == ""

import pytest
from msgspec.structs import replace

from spellproof.protocol.sampling import Sampling
from spellproof.protocol.transcript import Transcript
from spellproof.protocol.vocabulary import Vocabulary
from spellproof.soak.checks import Checker
from spellproof.soak.client import Answer, Heard, Part, Receipt
from spellproof.soak.traffic import Request

END = 2
PIECES = [b"", b"", b"<end>", b" ok ", b"\xe0\xb9", b"\x92", b"water", b"melon", b"\xff", b"abcd"]
OK, HALF, REST, WATER, MELON, BAD, ABCD = range(3, 10)


@pytest.fixture
def checker(release):
    return Checker(release, Vocabulary(PIECES, frozenset({END})))


def transcript(ids, resumed=(), finish="length"):
    return Transcript(
        prompt_ids=[OK] * 5,
        resumed_ids=list(resumed),
        sampling=Sampling(max_tokens=9),
        token_ids=ids,
        top_ids=[],
        top_logprobs=[],
        finish_reason=finish,
    )


def exchange(text: str, *parts: Transcript, tokens: int = 3):
    usage = {"prompt_tokens": 5, "completion_tokens": tokens, "total_tokens": 5 + tokens}
    answer = Answer(usage=usage)
    answer.choices[0] = Heard(text, "length")
    return answer, Receipt("finished", 5, tokens, [Part(0, "m", None, each) for each in parts])


def problems(checker, answer, receipt, **body) -> list[str]:
    return [each.problem for each in checker.problems(Request(body), answer, receipt)]


@pytest.mark.parametrize(
    ("ids", "body", "text", "tokens"),
    [
        ([OK, HALF, REST, END], {}, " ok ๒", 4),
        ([OK, HALF], {}, " ok \ufffd", 2),
        ([BAD, HALF, WATER], {}, "\ufffd\ufffdwater", 3),
        ([OK, HALF, REST, OK], {"stop": "๒"}, " ok ", 3),
        ([OK, HALF, REST, OK], {"stop": "๒", "include_stop_str_in_output": True}, " ok ๒", 3),
        ([WATER, MELON, OK], {"stop": ["term", "zz"]}, "wa", 2),
        ([ABCD, OK], {"stop": ["abcd", "bc"]}, "a", 1),
        ([ABCD, OK], {"stop": ["c", "bc"]}, "a", 1),
        ([OK, WATER], {"stop_token_ids": [WATER]}, " ok ", 2),
    ],
)
def test_the_true_text_is_the_bytes_decoded_and_cut_at_the_stop(checker, ids, body, text, tokens):
    assert checker.write(Request(body), transcript(ids))[:2] == (text, tokens)


def test_a_dummy_prefix_is_dropped_from_a_chat_and_kept_in_a_continuation(release):
    checker = Checker(release, Vocabulary(PIECES, frozenset({END}), dummy_prefix=True))
    assert checker.write(Request({"messages": []}), transcript([OK, OK])).text == "ok  ok "
    assert checker.write(Request({"prompt": "x"}), transcript([OK, OK])).text == " ok  ok "


@pytest.mark.parametrize(
    ("prompt_end", "written", "parted"),
    [
        ("", "<think>|\nok|\n</think>|\n\nno |ok|!", ("ok", "no ", 5)),
        ("<think>\n", "ok\n|</think>|yes", ("ok", "yes", 3)),
        ("", "<think>|ok\n", ("ok\n", "", 2)),
        ("</think>\n", "<think>|a", ("", "<think>a", 2)),
        ("", "a|<think>|b", ("", "a<think>b", 3)),
    ],
)
def test_reasoning_is_set_apart_and_stops_apply_only_to_the_answer(
    release, prompt_end, written, parted
):
    pieces = [each.encode() for each in ("", "", "", prompt_end, *written.split("|"))]
    checker = Checker(release, Vocabulary(pieces, frozenset()), reasons=True)
    ids = list(range(4, len(pieces)))
    truth = checker.write(Request({"messages": [], "stop": "ok"}), transcript(ids))
    assert (truth.reasoning, truth.text, truth.tokens) == parted


def test_a_constrained_reply_that_ended_must_be_json(checker):
    answer, receipt = exchange("water", transcript([WATER, END], finish="stop"), tokens=2)
    answer.choices[0].finish = "stop"
    assert problems(checker, answer, receipt) == []
    assert problems(checker, answer, receipt, response_format={}) == [
        "a constrained reply is not JSON"
    ]


def test_a_character_that_two_miners_share_is_one_character(checker):
    parts = transcript([OK, HALF], finish=None), transcript([REST], resumed=[OK, HALF])
    assert problems(checker, *exchange(" ok ๒", *parts)) == []
    assert problems(checker, *exchange(" ok \ufffd\ufffd", *parts)) == [
        "the text is not what the tokens spell"
    ]


def test_a_miner_that_resumes_from_other_ids_is_a_mismatch(checker):
    parts = transcript([WATER], finish=None), transcript([HALF, REST], resumed=[OK])
    assert problems(checker, *exchange(" ok ๒", *parts)) == ["a miner resumed from other ids"]


def test_a_caller_who_left_may_have_a_start_of_the_text_and_nothing_else(checker):
    answer, receipt = exchange("", transcript([OK, HALF, REST]))
    answer.left = True
    for text, expected in (" ok", 0), (" ok \ufffd", 1):
        answer.choices[0] = Heard(text)
        assert len(problems(checker, answer, receipt)) == expected
    answer.choices[0] = Heard(" ok")
    overbilled = replace(receipt, completion_tokens=4)
    assert problems(checker, answer, overbilled) == ["the bill is for more than was written"]


def test_usage_and_the_bill_must_both_be_the_count_of_tokens(checker):
    assert problems(checker, *exchange(" ok ๒", transcript([OK, HALF, REST]), tokens=2)) == [
        "the usage is not the count of tokens",
        "the bill is not the count of tokens",
    ]


def test_a_missing_choice_a_wrong_finish_and_false_logprob_bytes_are_mismatches(checker):
    answer, receipt = exchange(" ok ๒", transcript([OK, HALF, REST]))
    assert problems(checker, answer, receipt, messages=[], logprobs=True) == [
        "the logprobs hold other bytes"
    ]
    answer.choices[0].finish = "stop"
    assert problems(checker, answer, receipt, n=2) == ["the finish reason is wrong"] * 2


@pytest.mark.parametrize(
    ("calls", "finish", "found"),
    [
        ([["jot", '{"a": 1}']], "tool_calls", []),
        ([["jot", '{"a": 2}']], "tool_calls", ["a call is not what the tokens spell"]),
        ([["jot", '{"a": 1']], "tool_calls", ["a call's arguments are not JSON"]),
        ([["jot", '{"a": 1}']], "stop", ["the finish reason is wrong"]),
        ([], "stop", ["a forced call was not made", "the text is not what the tokens spell"]),
    ],
)
def test_a_call_must_be_what_the_tokens_spell(release, calls, finish, found):
    pieces = [*PIECES, b'<tool_call>{"name": "jot", "arguments": {"a": 1}}</tool_call>']
    answer, receipt = exchange("", transcript([len(PIECES), END], finish="stop"), tokens=2)
    answer.choices[0] = Heard(finish=finish, calls=calls)
    checker = Checker(release, Vocabulary(pieces, frozenset({END})))
    assert problems(checker, answer, receipt, tool_choice="required") == found

from spellproof.protocol.vocabulary import Vocabulary
from spellproof.validator.operator.tokens import Span, Spelled, around, spans

WORDS = Vocabulary([b"a", b"\xe6\xb8", b"\x85", b"\xff"], frozenset())


def test_a_character_in_two_tokens_is_shown_whole_and_marked_if_either_is():
    assert spans([0, 1, 2, 0], WORDS, {2: {"sampler"}}) == [
        Span([0], "a", set()),
        Span([1, 2], "清", {"sampler"}),
        Span([0], "a", set()),
    ]


def test_bytes_that_are_no_text_are_spelled_out_and_none_is_lost():
    assert [each.text for each in spans([3, 0, 1], WORDS)] == ["\\xff", "a", "\\xe6\\xb8"]


def test_without_a_vocabulary_tokens_are_shown_by_id():
    assert [each.text for each in spans([7, 9], None)] == [" 7", " 9"]
    assert around([7], None, None).before == [Spelled(7, None)]


def test_an_id_that_does_not_exist_has_no_true_bytes():
    where = around([0] * 40, (99, b"x"), WORDS)
    assert (where.position, len(where.before)) == (40, 16)
    assert (where.sent, where.true) == (Spelled(99, "78"), Spelled(99, None))

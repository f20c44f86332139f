import json

import pytest

from spellproof.protocol.grammar import Grammars, barred
from spellproof.protocol.lark import Lark, Thinking
from spellproof.protocol.release import GrammarOptions, Release


@pytest.fixture
def grammars(vocabulary, release):
    return Grammars(vocabulary.tokenizer_json, release)


def allowed(cursor, vocabulary) -> set[bytes]:
    [bars] = barred([cursor.mask], len(vocabulary.spellings))
    return {spelling for spelling, bar in zip(vocabulary.spellings, bars, strict=True) if not bar}


def ids(vocabulary, *spellings):
    return [vocabulary.spellings.index(each) for each in spellings]


def test_resumed_ids_are_replayed_and_a_complete_answer_can_only_end(grammars, vocabulary):
    lark = Lark(grammars)
    grammar = lark.grammar(lark.json({"type": "boolean"}))
    cursor = grammars.cursor(grammar, ids(vocabulary, b"tr"), strict=False)
    assert allowed(cursor, vocabulary) == {b"u", b"ue"}
    cursor.advance(*ids(vocabulary, b"ue"))
    assert (allowed(cursor, vocabulary), cursor.failure) == ({b"<|im_end|>"}, "")


@pytest.mark.parametrize(("grammar", "resumed"), [('start: "a"', [b"b"]), ("no grammar", [])])
def test_grammar_that_is_given_up_allows_only_the_end(grammars, vocabulary, grammar, resumed):
    cursor = grammars.cursor(grammar, ids(vocabulary, *resumed), strict=False)
    assert cursor.failure
    assert allowed(cursor, vocabulary) == {b"<|im_end|>"}


def test_validator_gives_up_before_the_token_on_which_an_engine_fails(grammars, vocabulary):
    lark = Lark(grammars)
    wide = {"type": "object", "properties": {f"p{n}": {} for n in range(600)}}
    grammar = lark.grammar(lark.json({"type": "array", "items": wide}))
    path = ids(vocabulary, b"[", b"{", b'"')
    engine, validator = (grammars.cursor(grammar, strict=strict) for strict in (False, True))
    assert len(validator.follow(path)) < len(engine.follow(path)) < len(path)
    assert "row has" in engine.failure


def test_tag_that_is_a_special_token_is_named_by_its_id(vocabulary, release):
    options = GrammarOptions(reasoning_tags=("<reponame>", "<filename>"))
    grammars = Grammars(vocabulary.tokenizer_json, release.model_copy(update={"grammar": options}))
    lark = Lark(grammars)
    grammar = lark.grammar(lark.json({"const": 7}), Thinking.MAYBE)
    for thought in ([b"<reponame>", b"so", b"<filename>"], [b"<reponame>", b"<filename>"], []):
        cursor = grammars.cursor(grammar, ids(vocabulary, *thought), strict=True)
        assert allowed(cursor, vocabulary) - {b"\n", b"\n\n", b"<reponame>"} == {b"7"}


def test_release_pins_its_grammar_options(release):
    stated = json.loads(release.model_dump_json())
    assert Release(**{k: v for k, v in stated.items() if k != "grammar"}).id == release.id
    assert Release(**stated | {"grammar": {"key_separator": ":"}}).id != release.id

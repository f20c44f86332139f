import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models

from spellproof.host.checkpoint import Checkpoint
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.protocol.faults import SetupError
from spellproof.protocol.vocabulary import Vocabulary

PIECES = ["<unk>", "</s>", "a", "▁ma", "▁▁", "ñ", *(f"<0x{byte:02X}>" for byte in range(256))]
GEMMA = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
LLAMA = [*GEMMA, decoders.Strip(" ", left=1)]


def sentencepiece(steps):
    vocab = {piece: token_id for token_id, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.BPE(vocab, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "</s>"])
    tokenizer.add_tokens(["▁▁▁", "<b>"])
    return tokenizer


def vocabulary_of(tokenizer, padding=0):
    return Vocabulary.from_tokenizer(tokenizer.to_str(), tokenizer.get_vocab_size() + padding)


def assert_spells_like(vocabulary, tokenizer):
    """Each id is decoded after a letter, where no rule for the start of a text applies."""
    letter, ids = tokenizer.token_to_id("a"), range(tokenizer.get_vocab_size())
    decoded = tokenizer.decode_batch([[letter, i] for i in ids], skip_special_tokens=False)
    assert [f"a{vocabulary.spellings[i].decode(errors='replace')}" for i in ids] == decoded


@pytest.mark.parametrize(
    ("name", "dummy_prefix"),
    [(DEFAULT_MODEL, False), ("openai-community/gpt2", False), ("google-t5/t5-small", True)],
)
def test_every_id_of_a_real_tokenizer_spells_what_it_decodes_to(name, dummy_prefix):
    text = Path(hf_hub_download(name, "tokenizer.json")).read_text(encoding="utf-8")
    tokenizer = Tokenizer.from_str(text)
    vocabulary = Vocabulary.from_tokenizer(text, tokenizer.get_vocab_size())
    assert_spells_like(vocabulary, tokenizer)
    assert vocabulary.dummy_prefix == dummy_prefix


def test_parts_of_characters_join_to_the_text_that_was_tokenized(checkpoint, vocabulary):
    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    known = {spelling[0] for spelling in vocabulary.spellings if len(spelling) == 1}
    assert len(known) == 256 - 21  # the tokenizer drops the other bytes
    points = [*range(0x800), *range(0x800, 0xD800, 61), *range(0xE000, 0x110000, 4099)]
    text = "".join(char for char in map(chr, points) if known.issuperset(char.encode()))
    assert b"".join(vocabulary.spellings[i] for i in tokenizer.encode(text).ids) == text.encode()


@pytest.mark.parametrize(("steps", "dummy_prefix"), [(LLAMA, True), (GEMMA, False)])
def test_sentencepiece_spells_spaces_fallback_bytes_and_added_tokens(steps, dummy_prefix):
    tokenizer = sentencepiece(steps)
    vocabulary = vocabulary_of(tokenizer)
    assert_spells_like(vocabulary, tokenizer)
    assert vocabulary.spellings[6:262] == [bytes([byte]) for byte in range(256)]
    assert vocabulary.control_ids == {0, 1}
    assert vocabulary.dummy_prefix == dummy_prefix == (tokenizer.decode([3]) == "ma")


def test_without_byte_fallback_a_piece_that_looks_like_a_byte_is_text():
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), ("<0x0A>", -1), ("▁a", -1)], unk_id=0))
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="never")
    vocabulary = vocabulary_of(tokenizer)
    assert (vocabulary.spellings[1:], vocabulary.dummy_prefix) == ([b"<0x0A>", b" a"], False)


def test_added_token_of_a_byte_level_tokenizer_is_its_own_text():
    tokenizer = Tokenizer(models.BPE({"é": 0, "  ": 1}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(["  ", "café", "<｜a▁b｜>"])
    spellings = [b"\xe9", b"  ", "café".encode(), "<｜a▁b｜>".encode()]
    assert vocabulary_of(tokenizer).spellings == spellings


def test_padding_beyond_the_tokenizer_spells_nothing():
    assert vocabulary_of(sentencepiece(LLAMA), padding=2).spellings[-3:] == [b"<b>", b"", b""]


def test_added_tokens_may_lie_beyond_the_logits_but_ordinary_ones_may_not():
    assert vocabulary_of(sentencepiece(LLAMA), padding=-2).spellings[-1] == b"\xff"
    with pytest.raises(SetupError, match="id 261, and the model has only 261 logits"):
        vocabulary_of(sentencepiece(LLAMA), padding=-3)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (decoders.WordPiece(), "WordPiece"),
        (decoders.BPEDecoder(), "BPEDecoder"),
        (decoders.CTC(), "CTC"),
        (decoders.Strip(" ", left=1), "Strip"),
    ],
)
def test_decoder_that_we_cannot_follow_is_refused_by_name(step, reason):
    with pytest.raises(SetupError, match=reason):
        vocabulary_of(sentencepiece([step]))


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"model": {"vocab": {}}, "decoder": null}'])
def test_file_that_is_no_tokenizer_is_refused(text):
    with pytest.raises(SetupError, match="cannot be known"):
        Vocabulary.from_tokenizer(text, 100)


def test_release_is_refused_if_its_tokenizer_cannot_be_mapped(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": 300}))
    (tmp_path / "model.safetensors").touch()
    sentencepiece([decoders.WordPiece()]).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(SetupError, match="WordPiece"):
        Checkpoint.fetch(str(tmp_path), weights=False).release()

import gzip
import json

import pytest

from spellproof.audit.transcript_file import read_transcripts
from spellproof.protocol.faults import SetupError
from tests.miner.tiny import TINY_RELEASE

GOOD = {
    "prompt_ids": [1, 9],
    "sampling": {"temperature": 0, "max_tokens": 1},
    "token_ids": [0],
    "top_ids": [list(range(20))],
    "top_logprobs": [[-1.0 - rank for rank in range(20)]],
    "finish_reason": "length",
}


def line(**changes):
    return json.dumps(GOOD | changes)


def read(tmp_path, content, name="work.jsonl"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_transcripts(tmp_path / name, TINY_RELEASE))


def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path):
    [(_, clean)] = read(tmp_path, line())
    nulls = GOOD["sampling"] | {"seed": None, "top_p": None, "user": "x"}
    untidy = f"\ufeff\r\n{line(note='kept', sampling=nulls)}  \r\n\r\n{line()}"
    assert read(tmp_path, untidy) == [(2, clean), (4, clean)]
    assert read(tmp_path, gzip.compress(untidy.encode()), "work.jsonl.GZ") == [
        (2, clean),
        (4, clean),
    ]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (line()[:-9], "truncated"),
        (f"[{line()}]", "one JSON object a line"),
        ("[" * 100_000, "one JSON object a line"),
        (line(token_ids=["a"]), r"token_ids\[0\]"),
        (line(token_ids=[256]), "token_ids holds the id 256"),
        (line(token_ids=[0, 1]), "top_ids has 1 rows for 2 tokens"),
        (line(top_logprobs=[[-1.0]]), r"top_logprobs\[0\] has 1 entries"),
        (line(prompt_ids=[1] * 2000), "context holds 1024"),
        (line(sampling={"max_tokens": 1, "top_p": 7}), "top_p"),
        (line(format=2), "format"),
        (" " * 3_000_000, "longer than any transcript"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_reported_with_its_number_and_cause(tmp_path, bad, cause):
    with pytest.raises(SetupError, match=f"line 2: .*{cause}"):
        read(tmp_path, f"{line()}\n{bad}")


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (b"\n", "empty.jsonl", "holds no transcript"),
        (line().encode("utf-16"), "wide.jsonl", "not UTF-8"),
        (gzip.compress(line().encode(), mtime=0), "packed.jsonl", r"name it \.gz"),
        (gzip.compress(line().encode(), mtime=0)[:-12], "cut.jsonl.gz", "cannot read"),
        (line().encode(), "plain.jsonl.gz", "Not a gzipped file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_refused_with_the_cause(tmp_path, content, name, cause):
    with pytest.raises(SetupError, match=cause):
        read(tmp_path, content, name)

import json

import pytest

from spellproof.protocol.faults import SetupError
from spellproof.soak.prompts import read_prompts

TEXTS = ["Name a gas.", '清\u2028水, "quoted"']
ASKED = [{"messages": [{"role": "user", "content": text}]} for text in TEXTS]
LINES = [json.dumps({"prompt": text}, ensure_ascii=False) for text in TEXTS]


def read(tmp_path, name: str, content: str | bytes):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\n".join(TEXTS)),
        ("p.txt", "\ufeff" + "\r\n\r\n".join(TEXTS) + "  \r\n\r\n"),
        ("p.txt", "\r".join(TEXTS)),
        ("p.jsonl", "\n".join(LINES)),
        ("p.JSONL", "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n"),
        ("p.txt", "\n".join(LINES)),
        ("p.jsonl", ",\n".join(LINES)),
        ("p.jsonl", "\n".join(map(json.dumps, TEXTS))),
        ("p.jsonl", "\n".join(json.dumps(each["messages"]) for each in ASKED)),
        ("p.jsonl", "\n".join(json.dumps(each, indent=2) for each in ASKED)),
        ("p.json", json.dumps(ASKED, indent=2)),
        ("p.jsonl", "\n".join(json.dumps({"custom_id": "1", "body": each}) for each in ASKED)),
    ],
)
def test_a_file_gives_the_same_prompts_however_it_was_saved(tmp_path, name, content):
    assert read(tmp_path, name, content) == ASKED


def test_a_line_keeps_its_sampling_settings_and_loses_its_own_answer(tmp_path):
    messages = [*ASKED[0]["messages"], {"role": "assistant", "content": "Neon."}]
    line = {"messages": messages, "temperature": "0", "max_completion_tokens": 9.0, "stop": None}
    line |= {"model": "another", "stream": True}
    assert read(tmp_path, "p.jsonl", json.dumps(line)) == [
        ASKED[0] | {"temperature": 0, "max_tokens": 9}
    ]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("p.txt", " \n\n", "holds no prompt"),
        ("p.txt", "café".encode("cp1252"), "save it as UTF-8"),
        ("p.txt", "Hello".encode("utf-16-le"), "save it as UTF-8"),
        ("p.jsonl", f"{LINES[0]}\n\n{{'prompt': 1}}", "line 3 .* is not JSON"),
        ("p.jsonl", f'{LINES[0]}\n{{"question": "Why?"}}', 'line 2 .* needs "prompt"'),
        ("p.jsonl", '{"messages": ["Hi"]}', 'line 1 .* needs "prompt"'),
        ("p.jsonl", '{"prompt": "Hi", "max_tokens": "many"}', "line 1 .*max_tokens"),
        ("p.jsonl", '{"prompt": "Hi", "n": 0}', "line 1 .*n"),
        ("p.json", "[" * 100_000, "line 1 .* nests too deeply"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_place(tmp_path, name, content, complaint):
    with pytest.raises(SetupError, match=complaint):
        read(tmp_path, name, content)

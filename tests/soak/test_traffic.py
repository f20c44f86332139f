import contextlib
from dataclasses import replace

import pytest

from spellproof.protocol.sampling import Sampling
from spellproof.soak.traffic import KINDS, Shape, chosen_kinds, visit

SHAPE = Shape(
    context_length=8192,
    longest_prompt=3000,
    longest_reply=64,
    greedy=False,
    chat=True,
    fragments=range(100, 200),
    vocab_size=1000,
)
ALL = chosen_kinds("all", own_prompts=False)
ANSWER = "ข้อ ๑ ถูก, and so on"


def requests(seed: int = 0, shape: Shape = SHAPE, kinds=ALL, visits: int = 300) -> list:
    made = []
    for number in range(visits):
        kind, steps = visit(seed, number, kinds, shape)
        with contextlib.suppress(StopIteration):
            step = next(steps)
            while True:
                made += [(kind, request) for request in step]
                step = steps.send(ANSWER)
    return made


def test_a_seed_decides_the_traffic():
    assert requests(1) == requests(1) != requests(2)


def test_a_few_hundred_visits_use_every_kind_and_every_sampling_setting():
    made = requests()
    assert {kind for kind, _ in made} == KINDS.keys() - {"own"}
    used = {name for _, request in made for name in request.body}
    assert used >= {*Sampling.__struct_fields__} - {"grammar"}
    assert max(len(str(request.body).split()) for _, request in made) > 1000


def test_greedy_traffic_has_no_temperature_but_zero():
    assert {r.body["temperature"] for _, r in requests(shape=replace(SHAPE, greedy=True))} == {0}


def test_a_model_with_no_chat_template_gets_only_completions():
    assert not any(request.chat for _, request in requests(shape=replace(SHAPE, chat=False)))


def test_an_aimed_stop_is_cut_from_the_answer_to_the_same_request():
    made = [r.body for _, r in requests(kinds={"aimed-stops": KINDS["aimed-stops"]}, visits=20)]
    for first, second in zip(made[::2], made[1::2], strict=True):
        assert first.items() <= second.items()
        assert [stop in ANSWER for stop in second["stop"]] == [False, True]


@pytest.mark.parametrize("greedy", [False, True])
def test_an_operators_own_settings_stand_unless_all_must_be_greedy(greedy):
    own = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0.4, "max_tokens": 7}
    shape = replace(SHAPE, own_prompts=[own], greedy=greedy)
    for _, request in requests(shape=shape, kinds={"own": KINDS["own"]}, visits=10):
        assert (own | {"temperature": 0 if greedy else 0.4}).items() <= request.body.items()

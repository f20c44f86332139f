from hypothesis import given
from hypothesis import strategies as st

from spellproof.miner.runtime.cells import START, Cells

TEXTS = st.lists(st.integers(0, 2), min_size=1, max_size=6)


@given(
    st.lists(st.tuples(TEXTS, st.booleans(), st.integers(0, 5)), max_size=40), st.integers(0, 12)
)
def test_a_held_cell_always_has_its_holders_prefix(jobs, keep):
    cells, content, holders = Cells(12, keep=keep), {}, []

    def release(index):
        for cell in reversed(holders.pop(index % len(holders))[1]):
            cells.let_go(cell)

    for text, looks, victim in jobs:
        while cells.room < len(text):
            release(victim)
        held = []
        for at, token in enumerate(text):
            before = held[-1] if held else START
            if (cell := cells.find(before, token) if looks else None) is None:
                content[fresh := cells.take()] = text[: at + 1]
                cell = cells.publish(fresh, before, token)
            held.append(cell)
        holders.append((text, held))
        for whole, its in holders:
            assert [content[cell] for cell in its] == [whole[: n + 1] for n in range(len(whole))]
        assert cells.room == 12 - len({cell for _, its in holders for cell in its})
        assert max(content) < 12


def test_idle_prefixes_claim_no_more_cells_than_are_kept():
    cells, used = Cells(1000, keep=5), set()
    for token in range(100):
        used.add(cell := cells.publish(cells.take(), START, token))
        cells.let_go(cell)
    assert len(used) == 5
    assert cells.find(START, 94) is None
    assert cells.find(START, 95) is not None

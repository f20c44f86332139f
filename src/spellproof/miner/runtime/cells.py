"""Which cell of the KV cache holds which token. Sequences with a common prefix share its cells."""

from collections import OrderedDict

# What comes before a sequence's first token.
START = -1


class Cells:
    """A cell is known by the cell before it and its token id, which makes a trie of prefixes.

    A cell that no sequence holds stays findable until it is needed, oldest first. Sequences let go
    from their last token back, so a cell is always evicted before the one that it follows.
    """

    def __init__(self, count: int, *, keep: int) -> None:
        """Once `keep` cells have been written, idle ones are evicted before new ones are used."""
        self.room = count
        self._keep = keep
        self._holders: list[int] = []
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_prefix: dict[tuple[int, int], int] = {}
        self._prefix_of: dict[int, tuple[int, int]] = {}

    def find(self, before: int, token_id: int) -> int | None:
        """Hold the cell that has this token after this prefix, if there is one."""
        cell = self._by_prefix.get((before, token_id))
        if cell is not None:
            self._idle.pop(cell, None)
            self._hold(cell)
        return cell

    def take(self) -> int:
        """Hold a cell to write in. There must be room."""
        if self._blank:
            cell = self._blank.pop()
        elif self._idle and len(self._holders) >= self._keep:
            cell, _ = self._idle.popitem(last=False)
            del self._by_prefix[self._prefix_of.pop(cell)]
        else:
            cell = len(self._holders)
            self._holders.append(0)
        self._hold(cell)
        return cell

    def publish(self, cell: int, before: int, token_id: int) -> int:
        """Make a written cell findable. If it has a twin, hold and return that one instead."""
        if (twin := self.find(before, token_id)) is not None:
            self.let_go(cell)
            return twin
        self._by_prefix[before, token_id] = cell
        self._prefix_of[cell] = before, token_id
        return cell

    def let_go(self, cell: int) -> None:
        self._holders[cell] -= 1
        if not self._holders[cell]:
            self.room += 1
            if cell in self._prefix_of:
                self._idle[cell] = None
            else:
                self._blank.append(cell)

    def _hold(self, cell: int) -> None:
        self.room -= not self._holders[cell]
        self._holders[cell] += 1

"""Finding markers, such as stop strings, in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class Markers:
    """Strings to watch for. The first to be complete wins; on a tie, the longest."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._sorted = sorted(set(markers) - {""})
        self.openers = frozenset(marker[0] for marker in self._sorted)
        self._by_last_char: dict[str, list[str]] = {}
        for marker in self._sorted:
            self._by_last_char.setdefault(marker[-1], []).append(marker)

    def first(self, text: str, searched: int) -> tuple[int, str] | None:
        """Where the winner starts, given that none is complete in `text[:searched]`."""
        found = [
            (start + len(marker), start, marker)
            for char in self._by_last_char.keys() & text[searched:]
            for marker in self._by_last_char[char]
            if (start := text.find(marker, max(0, searched - len(marker) + 1))) >= 0
        ]
        return min(found)[1:] if found else None

    def undecided_from(self, text: str) -> int:
        """Where the longest ending of `text` starts that could still become a marker."""
        for start, char in enumerate(text):
            if char in self.openers:
                ending = text[start:]
                nearest = bisect_left(self._sorted, ending)
                if nearest < len(self._sorted) and self._sorted[nearest].startswith(ending):
                    return start
        return len(text)


class HoldBack:
    """Keeps back only what could still become a marker, so never more than one marker's length."""

    __slots__ = ("_markers", "held")

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self.held = ""

    def feed(self, text: str) -> tuple[str, str, str]:
        """Like `str.partition`: the text that is now clear, the marker if one is complete, and
        what follows it. That rest is unread, so it can be fed to other markers."""
        searched = len(self.held)
        if not searched and self._markers.openers.isdisjoint(text):
            return text, "", ""
        text = self.held + text
        if winner := self._markers.first(text, searched):
            start, marker = winner
            self.held = ""
            return text[:start], marker, text[start + len(marker) :]
        start = self._markers.undecided_from(text)
        self.held = text[start:]
        return text[:start], "", ""

    def flush(self) -> str:
        """No more text will come, so what is held was no marker."""
        held, self.held = self.held, ""
        return held

"""For a duty that tries again and again: it logs each cause of failure once, not every round."""

import logging


class Complaint:
    def __init__(self, log: logging.Logger, consequence: str) -> None:
        self._log = log
        self._consequence = consequence
        self._cause: str | None = None

    def make(self, cause: object) -> None:
        if str(cause) != self._cause:
            self._cause = str(cause)
            self._log.error("%s: %s", self._consequence, cause)

    def drop(self) -> None:
        self._cause = None

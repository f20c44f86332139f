"""What the HTTP layer asks of the network behind it."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from spellproof.protocol.faults import ValidatorFault
from spellproof.protocol.job import Token
from spellproof.protocol.sampling import Sampling
from spellproof.protocol.transcript import Finish


class Choice(NamedTuple):
    prompt_ids: list[int]
    sampling: Sampling  # normalised, and within the context length


@dataclass(frozen=True)
class Order:
    id: str  # the `id` of the reply, by which the caller can ask for its receipt
    key: int
    choices: Sequence[Choice]
    prompt_tokens: int  # as billed: a prompt that several choices share counts once
    # The caller is sent no text until `serve` has been left, which then waits for the audit.
    audit_first: bool
    release: str


class Delivery(NamedTuple):
    """The next tokens of one choice. Each has passed the spelling check."""

    choice: int
    tokens: list[Token]
    finish: Finish | None  # "stop" if the last token is a stop id


class Outlet(Protocol):
    def take(self, choice: int, tokens: list[Token]) -> bool:
        """Whether it took these tokens, which are not the last of their choice."""


class Reply(Protocol):
    def __aiter__(self) -> AsyncIterator[Delivery]:
        """Ends when every choice has finished or was stopped. A miner's failure does not show
        here unless no other can continue, which raises `ValidatorFault`."""

    def bypass(self, outlet: Outlet) -> None:
        """Offer new tokens to `outlet` first, which saves waking a task for each. Those that it
        declines come from the iterator, and none overtakes them."""

    def stop(self, choice: int, tokens: int) -> None:
        """A stop string ended `choice` at its `tokens`-th token: cancel the miner, and bill that
        many. Call it before asking for the next delivery."""

    def dispute(self, choice: int, tokens: int, fault: ValidatorFault) -> None:
        """After so many tokens, `choice` has one that its grammar bars. The reply fails, and the
        job that holds that token is audited, and neither billed nor paid."""


class Service(Protocol):
    @property
    def ready_miners(self) -> int:
        """How many could take a request. None while the validator drains or cannot record."""

    def room(self, release: str) -> int:
        """The share of a model's requests that this one of its releases should get."""

    async def authenticate(self, secret: str) -> int:
        """The id of the API key. Raises `CallerError` if it is unknown, revoked or expired."""

    def serve(self, order: Order) -> AbstractAsyncContextManager[Reply]:
        """Entering reserves a slot, after a short queue at most, or raises `CallerError` (429)
        or `ValidatorFault` (503). Further choices start as slots come free.

        Leaving, for any reason, cancels what still runs and commits usage and evidence. It raises
        `ValidatorFault` if that fails, or if the order is `audit_first` and the audit does not
        pass it, so the last event of a reply is sent only afterwards.
        """

    async def receipt(self, key: int, reply_id: str) -> dict[str, Any]:
        """The receipts and verdicts of the key's own reply. Raises `CallerError` (404) if none."""

"""Every call to the chain.

Each runs on a thread and a connection of its own. The SDK decodes and encrypts without yielding,
which on the daemon's loop would delay tokens, and a kept connection would cache a nonce that
another gateway has since used.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import bittensor as bt
from bittensor import sp_core
from bittensor.settings import resolve_endpoint

from spellproof.chain.hotkey import Hotkey
from spellproof.chain.metagraph import ChainError, Metagraph, Neuron, OutcomeUnknown
from spellproof.protocol.faults import SetupError

READ_SECONDS = 30.0
# Ten blocks. Finality takes about three.
WRITE_SECONDS = 120.0
# The chain refuses a transaction that is older than this.
MORTAL_BLOCKS = 32
# How far the head may be past the final block at which weights were decided on.
FRESH_BLOCKS = 16
# So by now such weights are on the chain or never will be, with room for `WRITE_SECONDS`.
LAPSE_BLOCKS = FRESH_BLOCKS + MORTAL_BLOCKS + 16

_T = TypeVar("_T")


class Subnet:
    """Its futures fail with `ChainError`, and with nothing else."""

    def __init__(self, chain: str, netuid: int, hotkey: Hotkey) -> None:
        try:
            resolve_endpoint(chain)
        except ValueError as error:
            raise SetupError(f"bad setting: chain: {error}") from None
        self.chain = chain
        self.netuid = netuid
        self.hotkey = hotkey

    def us(self, metagraph: Metagraph) -> Neuron:
        if neuron := metagraph.neurons.get(self.hotkey.address):
            return neuron
        raise ChainError(f"hotkey {self.hotkey.ss58} is not registered on subnet {self.netuid}")

    def read(self) -> Future[Metagraph]:
        """At the last final block."""

        async def read(client: bt.Client) -> Metagraph:
            return await self._metagraph(client, await client.finalized_block())

        return self._start(read, READ_SECONDS)

    def publish(self, endpoint: str) -> Future[None]:
        host, _, port = endpoint.rpartition(":")

        async def intent(_: bt.Client) -> Any:
            return bt.ServeAxon(netuid=self.netuid, ip=host.strip("[]"), port=int(port))

        return self._submit(intent)

    def set_weights(self, paid: Mapping[str, int], version: int, decided_at: int) -> Future[None]:
        """Addresses become UIDs at the head of the chain, just before signing."""

        async def intent(client: bt.Client) -> Any:
            head = await self._metagraph(client, await client.block())
            if not 0 <= head.block - decided_at <= FRESH_BLOCKS:
                raise ChainError(f"the head, block {head.block}, is far from block {decided_at}")
            weights = head.weights(self.us(head), paid)
            uids, amounts = list(weights), [float(amount) for amount in weights.values()]
            return bt.SetWeights(self.netuid, uids=uids, weights=amounts, version_key=version)

        return self._submit(intent)

    def has_lapsed(self, decided_at: int, metagraph: Metagraph) -> bool:
        """Whether weights that were decided on at that block can no longer be included."""
        return metagraph.block > decided_at + LAPSE_BLOCKS

    async def _metagraph(self, client: bt.Client, block: int) -> Metagraph:
        graph = await client.subnets.metagraph(self.netuid, block, commitments=False)
        if graph is None:
            raise ChainError(f"the chain has no subnet {self.netuid}")
        neurons = [
            Neuron(
                uid=each.uid,
                hotkey=each.hotkey,
                address=bytes(sp_core.ss58_decode(each.hotkey)).hex(),
                permit=each.validator_permit,
                stake=each.total_stake.rao / 10**9,
                endpoint=each.axon,
                weights_set_at=each.last_update,
            )
            for each in graph.neurons
        ]
        rate_limit = await client.hyperparameters.weights_rate_limit(self.netuid)
        return Metagraph(block, {each.address: each for each in neurons}, rate_limit)

    def _submit(self, make_intent: Callable[[bt.Client], Awaitable[Any]]) -> Future[None]:
        in_doubt = False

        async def submit(client: bt.Client) -> None:
            nonlocal in_doubt
            intent, keypair = await make_intent(client), self.hotkey.keypair
            await client.plan(intent, keypair)  # what a dry run refuses was surely not sent
            in_doubt = True
            result = await client.execute(intent, keypair, period=MORTAL_BLOCKS)
            in_doubt = result.success or result.block_hash is None  # else it failed in a block
            result.raise_for_failure()

        return self._start(submit, WRITE_SECONDS, lambda: in_doubt)

    def _start(
        self,
        use: Callable[[bt.Client], Awaitable[_T]],
        seconds: float,
        in_doubt: Callable[[], bool] = lambda: False,
    ) -> Future[_T]:
        future: Future[_T] = Future()
        future.set_running_or_notify_cancel()

        async def connected() -> _T:
            async with asyncio.timeout(seconds), bt.Client(self.chain) as client:
                return await use(client)

        def run() -> None:
            try:
                future.set_result(asyncio.run(connected()))
            except Exception as error:  # noqa: BLE001 - a node can make the SDK raise anything
                cause = _describe(error, seconds)
                future.set_exception((OutcomeUnknown if in_doubt() else ChainError)(cause))

        threading.Thread(target=run, name="chain", daemon=True).start()  # it delays no exit
        return future


def _describe(error: Exception, seconds: float) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer within {seconds:g} s"
    return str(error) if isinstance(error, ChainError | bt.BittensorError) else repr(error)

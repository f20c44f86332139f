"""Sets each settled epoch's pay as weights on the chain, once, whichever gateways are running."""

import asyncio
import logging
import time

from prometheus_client import CollectorRegistry, Gauge
from sqlalchemy import Connection

from spellproof.chain.metagraph import ChainError, Metagraph, OutcomeUnknown
from spellproof.chain.registry import SubnetRegistry
from spellproof.host.complaint import Complaint
from spellproof.validator.gateway.recorder import Recorder
from spellproof.validator.store import postings
from spellproof.validator.store.database import StoreError
from spellproof.validator.store.epochs import open_epoch
from spellproof.validator.store.postings import Outbox, Posting

log = logging.getLogger(__name__)

# Five blocks. The chain is asked only while an epoch waits.
ROUND_SECONDS = 60.0


class WeightSetter:
    def __init__(
        self, registry: SubnetRegistry, recorder: Recorder, version: int, metrics: CollectorRegistry
    ) -> None:
        self._subnet = registry.subnet
        self._recorder = recorder
        self._version = version
        self._waiting = Gauge(
            "spellproof_epochs_waiting", "Settled epochs not yet set as weights", registry=metrics
        )
        Gauge(
            "spellproof_chain_read_at", "When the members were last read", registry=metrics
        ).set_function(lambda: registry.read_at)

    async def run(self) -> None:
        complaint = Complaint(log, "weights are waiting")
        while True:
            try:
                await self.round()
                complaint.drop()
            except ChainError as error:
                complaint.make(error)
            except StoreError as error:
                complaint.make(error.cause)
            await asyncio.sleep(ROUND_SECONDS)

    async def round(self) -> None:
        outbox = await self._recorder.write(_look)
        self._waiting.set(len(outbox.waiting))
        if not outbox.waiting:
            return
        metagraph = await asyncio.wrap_future(self._subnet.read())
        us = self._subnet.us(metagraph)
        if outbox.open:
            await self._resolve(outbox.open, metagraph)
        elif not us.permit:
            raise ChainError(f"hotkey {us.hotkey} has no validator permit")
        elif metagraph.block - us.weights_set_at >= metagraph.weights_rate_limit:
            await self._post(outbox, metagraph.block)

    async def _post(self, outbox: Outbox, block: int) -> None:
        posting = await self._recorder.write(postings.begin, outbox, block)
        if posting is None:
            return
        paid = await self._recorder.in_turn(lambda store: store.read(postings.pay_in, posting))
        try:
            await asyncio.wrap_future(self._subnet.set_weights(paid, self._version, block))
        except OutcomeUnknown:
            raise
        except ChainError:
            await self._recorder.write(postings.abandon, posting)
            raise
        await self._finish(posting)

    async def _resolve(self, posting: Posting, metagraph: Metagraph) -> None:
        """Its sender is still waiting, or died, or lost the answer. The chain knows."""
        if self._subnet.us(metagraph).weights_set_at > posting.block:
            await self._finish(posting)
        elif self._subnet.has_lapsed(posting.block, metagraph):
            await self._recorder.write(postings.abandon, posting)
            log.warning("the weights of %s never reached the chain; trying again", _name(posting))

    async def _finish(self, posting: Posting) -> None:
        await self._recorder.write(postings.finish, posting, time.time())
        log.info("the weights of %s are set", _name(posting))


def _look(db: Connection) -> Outbox:
    open_epoch(db, time.time())  # epochs must turn even with no work, or old weights would stand
    return postings.read_outbox(db)


def _name(posting: Posting) -> str:
    first, last = posting.first_epoch, posting.last_epoch
    return f"epoch {last}" if first == last else f"epochs {first} to {last}"

"""Keeps a miner's endpoint on the chain."""

import asyncio
import logging

from spellproof.chain.metagraph import ChainError
from spellproof.chain.registry import SubnetRegistry
from spellproof.host.complaint import Complaint

log = logging.getLogger(__name__)

# The chain takes one endpoint in 50 blocks, so a refusal is tried again a few times within that.
RETRY_SECONDS = 120.0


async def keep_published(registry: SubnetRegistry, endpoint: str | None) -> None:
    """A restart publishes nothing new, and a hotkey that registers again is published again."""
    complaint = Complaint(log, "validators may not find this miner")
    while True:
        try:
            if registry.metagraph:
                published = registry.subnet.us(registry.metagraph).endpoint
                if not (endpoint or published):
                    raise ChainError("the chain has no endpoint for it; set --public-endpoint")
                if endpoint and endpoint != published:
                    await asyncio.wrap_future(registry.subnet.publish(endpoint))
                    log.info("published %s on subnet %d", endpoint, registry.subnet.netuid)
                complaint.drop()
        except ChainError as error:
            complaint.make(error)
        await asyncio.sleep(RETRY_SECONDS)

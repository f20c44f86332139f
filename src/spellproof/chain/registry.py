"""A subnet's members, as last read from the chain."""

import hashlib
import logging
import time
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

from spellproof.chain.metagraph import ChainError, Metagraph
from spellproof.host.complaint import Complaint
from spellproof.host.files import private_folder
from spellproof.host.registry import FileRegistry, Members
from spellproof.protocol.faults import SetupError

if TYPE_CHECKING:
    from spellproof.chain.subnet import Subnet

log = logging.getLogger(__name__)

# Five blocks. Public nodes limit how often one address may connect.
REFRESH_SECONDS = 60.0


class SubnetRegistry:
    """Only making one waits for the chain. While the chain is down the members stay as they were,
    also across a restart, so that an outage there is none here."""

    def __init__(self, subnet: "Subnet", state: Path, least_stake: float = 0) -> None:
        self.subnet = subnet
        self.metagraph: Metagraph | None = None
        self.read_at = 0.0  # Unix time
        self._least_stake = least_stake
        chain = hashlib.sha256(subnet.chain.encode()).hexdigest()[:8]  # a URL can hold a secret
        self._copy = FileRegistry(private_folder(state) / f"subnet-{subnet.netuid}-{chain}.toml")
        self._members: Members | None = None
        self._left_out: dict[str, str] = {}
        self._complaint = Complaint(log, "keeping the subnet's last known members")
        try:
            self._take(subnet.read().result())
        except ChainError as error:
            if not self._copy.path.exists():
                raise SetupError(f"cannot read subnet {subnet.netuid}: {error}") from None
            self._members = self._copy.read()
            self._complaint.make(error)
        self._due = time.monotonic() + REFRESH_SECONDS

    def read(self) -> Members:
        """Answers at once, and asks the chain again if that is due."""
        if time.monotonic() >= self._due:
            self._due = float("inf")
            self.subnet.read().add_done_callback(self._refreshed)
        return self._members or Members()

    def _refreshed(self, reading: Future[Metagraph]) -> None:
        try:
            self._take(reading.result())
            self._complaint.drop()
        except SetupError as error:
            self._complaint.make(error)
        finally:
            self._due = time.monotonic() + REFRESH_SECONDS

    def _take(self, metagraph: Metagraph) -> None:
        if self.metagraph and metagraph.block < self.metagraph.block:
            raise ChainError("the node is behind the one that answered before")
        self.metagraph, self.read_at = metagraph, time.time()
        members, left_out = metagraph.members(self.subnet.hotkey.address, self._least_stake)
        for hotkey, reason in left_out.items() - self._left_out.items():
            log.info("an endpoint on the chain is ignored: %s", reason, extra={"miner": hotkey})
        before, self._members, self._left_out = self._members, members, left_out
        if members != before:
            self._copy.write(members)

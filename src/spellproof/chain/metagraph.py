"""A subnet at one block, and what follows from it: its members, and weights by UID."""

from collections.abc import Mapping
from typing import NamedTuple

from spellproof.chain.endpoints import public_endpoint
from spellproof.host.registry import Member, Members, MinerEntry
from spellproof.protocol.faults import SetupError


class ChainError(SetupError):
    """The chain cannot be reached, or it refused. Nothing on it has changed."""


class OutcomeUnknown(ChainError):
    """A transaction may have been sent, and may yet be included."""


class Neuron(NamedTuple):
    uid: int
    hotkey: str  # SS58, which is also the member's name
    address: str  # the same key in hex
    permit: bool
    stake: float
    endpoint: str | None
    weights_set_at: int  # a block


class Metagraph(NamedTuple):
    block: int
    neurons: Mapping[str, Neuron]  # by address, as a UID can change hands
    weights_rate_limit: int  # in blocks

    def members(self, us: str, least_stake: float) -> tuple[Members, dict[str, str]]:
        """Also, by hotkey, why each endpoint that was left out is not dialled."""
        validators, miners, left_out = [], [], {}
        for neuron in (each for each in self.neurons.values() if each.address != us):
            who = {"name": neuron.hotkey, "address": neuron.address}
            if neuron.permit and neuron.stake >= least_stake:
                validators.append(Member(**who))
            if neuron.endpoint:  # a miner with much stake holds a permit too
                try:
                    url = f"wss://{public_endpoint(neuron.endpoint)}"
                    miners.append(MinerEntry.model_validate(who | {"url": url}))
                except ValueError as error:
                    left_out[neuron.hotkey] = str(error)
        return Members(validators=tuple(validators), miners=tuple(miners)), left_out

    def weights(self, us: Neuron, paid: Mapping[str, int]) -> dict[int, int]:
        """The pay of a hotkey that has left goes to nobody, least of all to its UID's next holder.

        The chain takes no empty weights, and to set none would leave the last ones paying, perhaps
        a miner that has since been struck. So with nothing to pay, a validator names only itself.
        """
        earners = (each for each in self.neurons.values() if paid.get(each.address))
        return {each.uid: paid[each.address] for each in earners} or {us.uid: 1}

"""The settings by which either daemon joins a subnet. Without them the SDK is never imported."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from spellproof.chain.endpoints import public_endpoint
from spellproof.chain.registry import SubnetRegistry
from spellproof.host.files import load_identity
from spellproof.host.settings import Place, Settings
from spellproof.protocol.faults import SetupError
from spellproof.protocol.identity import BITTENSOR_EXTRA, Identity

if TYPE_CHECKING:
    from spellproof.chain.hotkey import Hotkey

PublicEndpoint = Annotated[str, AfterValidator(public_endpoint)]


class ChainSettings(Settings):
    chain: str | None = Field(
        None, description="A Bittensor network (finney, test) or a node's URL. [default: none]"
    )
    netuid: int | None = Field(
        None, ge=1, lt=2**16, description="The subnet on that chain to use as the registry."
    )
    hotkey: Place | None = Field(
        None, description="A wallet's hotkey file, to use in place of STATE/identity.pem."
    )

    @model_validator(mode="after")
    def _a_subnet_is_named_in_full(self) -> Self:
        if self.chain or self.netuid:
            if missing := [name for name in ChainSettings.model_fields if not getattr(self, name)]:
                raise ValueError(f"a subnet also needs {' and '.join(missing)}; none is assumed")
            if getattr(self, "registry", None):
                raise ValueError("members come from a registry file or from a chain, not both")
        return self

    def identity(self, state: Path) -> Identity:
        return _load_hotkey(self.hotkey) if self.hotkey else load_identity(state)

    def subnet_registry(self, state: Path, least_stake: float = 0) -> SubnetRegistry | None:
        """None unless a subnet is named. It waits for the chain, so call it before the loop."""
        if not (self.chain and self.netuid and self.hotkey):
            return None
        hotkey = _load_hotkey(self.hotkey)
        from spellproof.chain.subnet import Subnet

        return SubnetRegistry(Subnet(self.chain, self.netuid, hotkey), state, least_stake)


def _load_hotkey(file: Path) -> "Hotkey":
    if find_spec("bittensor") is None:
        raise SetupError(f"a hotkey needs {BITTENSOR_EXTRA}")
    from spellproof.chain.hotkey import Hotkey

    return Hotkey(file)

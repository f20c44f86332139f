"""A wallet's hotkey as an identity. The coldkey is never read."""

import codecs
from pathlib import Path

from bittensor import sp_core

from spellproof.protocol.faults import SetupError
from spellproof.protocol.identity import Identity


class Hotkey(Identity):
    def __init__(self, file: Path) -> None:
        try:
            content = file.read_bytes().removeprefix(codecs.BOM_UTF8)
        except OSError as error:
            raise SetupError(f"cannot read the hotkey {file}: {error.strerror}") from None
        if sp_core.keyfile_data_is_encrypted(content):
            raise SetupError(f"{file} is encrypted; a daemon needs a hotkey without a password")
        try:
            self.keypair = sp_core.deserialize_keypair_from_keyfile_data(content)
            self.keypair.sign(b"")  # the public file beside a hotkey loads, but cannot sign
        except (sp_core.KeyfileError, ValueError):  # its words could quote the secret
            raise SetupError(
                f"{file} holds no private hotkey; name ~/.bittensor/wallets/WALLET/hotkeys/HOTKEY"
            ) from None
        self.ss58: str = self.keypair.ss58_address
        super().__init__(bytes(self.keypair.public_key), self.keypair.sign)

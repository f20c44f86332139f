import subprocess
import sys

import pytest
from bittensor import sp_core

from spellproof.chain.hotkey import Hotkey
from spellproof.miner.settings import MinerSettings
from spellproof.protocol.faults import SetupError
from spellproof.protocol.identity import verify
from spellproof.validator.settings import LocalSettings, ValidatorSettings
from tests.chain.fake import SCHEMES, hotkey_file


@pytest.mark.parametrize("scheme", SCHEMES)
def test_signature_holds_only_for_its_key_and_statement(chain, scheme):
    key, other = chain.key("a", scheme), chain.key("b", scheme)
    signature = key.sign(b"statement")
    assert key.keypair.crypto_type == SCHEMES[scheme]
    assert verify(key.address, b"statement", signature)
    assert not verify(key.address, b"another", signature)
    assert not verify(other.address, b"statement", signature)
    as_other_scheme = signature[:-1] + bytes([signature[-1] ^ 0x80])
    for bad in (as_other_scheme, signature[1:], b"", b"\xff" * 64):
        assert not verify(key.address, b"statement", bad)
    for address in ("", "zz", "ff" * 32, key.address[2:]):
        assert not verify(address, b"statement", signature)


def test_hotkey_saved_by_an_editor_is_the_same_key(chain, tmp_path):
    content = hotkey_file(chain.folder, "a").read_bytes()
    (file := tmp_path / "edited").write_bytes(b"\xef\xbb\xbf" + content + b"\r\n")
    assert Hotkey(file).address == chain.key("a").address


def test_file_that_cannot_sign_names_its_cause(chain, tmp_path):
    good = hotkey_file(chain.folder, "a")
    (tmp_path / "locked").write_bytes(b"$NACL" + bytes(80))
    (tmp_path / "cut").write_bytes(good.read_bytes()[:150])
    (tmp_path / "empty").touch()
    assert sp_core.keyfile_data_is_encrypted((tmp_path / "locked").read_bytes())
    for file, cause in {
        tmp_path / "absent": "No such file",
        good.parent: "Is a directory",
        tmp_path / "locked": "encrypted",
        tmp_path / "cut": "no private hotkey",
        tmp_path / "empty": "no private hotkey",
        good.with_name("apub.txt"): "no private hotkey",
    }.items():
        with pytest.raises(SetupError, match=cause):
            Hotkey(file)


@pytest.mark.parametrize("kind", [MinerSettings, ValidatorSettings])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"netuid": 7, "hotkey": "k"}, "also needs chain; none is assumed"),
        ({"netuid": 7, "hotkey": "k", "chain": ""}, "also needs chain"),
        ({"chain": "somewhere"}, "also needs netuid and hotkey"),
        ({"chain": "somewhere", "netuid": 7, "hotkey": "k", "registry": "r"}, "not both"),
    ],
)
def test_no_network_is_assumed(tmp_path, kind, flags, cause):
    with pytest.raises(SetupError, match=cause):
        kind.load(state=tmp_path, **flags)


def test_unknown_network_is_refused_before_any_connection(chain, tmp_path):
    settings = ValidatorSettings(**chain.flags("a") | {"chain": "mainnet"})
    with pytest.raises(SetupError, match="Unknown network 'mainnet'"):
        settings.subnet_registry(tmp_path)
    assert chain.connections == 0


def test_local_network_never_joins_a_subnet(chain, tmp_path):
    settings = LocalSettings(state=tmp_path, **chain.flags("a")).for_validator(1)
    assert (settings.chain, settings.hotkey) == (None, None)


def test_hotkey_without_the_extra_says_how_to_get_it(chain, tmp_path, monkeypatch):
    settings = MinerSettings(**chain.flags("a"))
    monkeypatch.setitem(sys.modules, "bittensor", None)
    with pytest.raises(SetupError, match=r"pip install '\.\[bittensor\]'"):
        settings.identity(tmp_path)


def test_default_path_imports_nothing_of_the_sdk():
    program = """
import sys
import spellproof.miner.cli, spellproof.miner.process
import spellproof.validator.cli, spellproof.validator.local
from spellproof.protocol.identity import Identity, verify
key = Identity.generate()
assert verify(key.address, b"", key.sign(b""))
assert not [name for name in sys.modules if name.startswith("bittensor")]
"""
    subprocess.run([sys.executable, "-c", program], check=True)

import hashlib

from spellproof.protocol.identity import Identity, statement, statement_hash, verify

SIGNER = Identity.generate()
SIGNATURE = SIGNER.sign(b"work")


def test_signature_holds_only_for_its_signer_and_statement():
    assert verify(SIGNER.address, b"work", SIGNATURE)
    assert not verify(SIGNER.address, b"other work", SIGNATURE)
    assert not verify(Identity.generate().address, b"work", SIGNATURE)


def test_malformed_signature_is_refused():
    for signature in (b"", SIGNATURE[:63], SIGNATURE + b"\0", bytes(64)):
        assert not verify(SIGNER.address, b"work", signature)


def test_malformed_address_is_refused():
    for address in ("", "no hex", SIGNER.address[:62], "ff" * 32):
        assert not verify(address, b"work", SIGNATURE)


def test_key_that_anyone_can_sign_for_is_refused():
    """Its holder could disown every receipt."""
    neutral_point = (1).to_bytes(32, "little")
    assert not verify(neutral_point.hex(), b"work", neutral_point + bytes(32))


def test_each_part_of_a_statement_carries_its_length():
    parts = "work", "é", b"", b"\1\2"
    framed = b"\4\0\0\0\0\0\0\0work\2\0\0\0\0\0\0\0\xc3\xa9" + bytes(8) + b"\2\0\0\0\0\0\0\0\1\2"
    assert statement(*parts) == framed
    assert statement_hash(*parts) == hashlib.sha256(framed).digest()

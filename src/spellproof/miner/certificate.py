"""The self-signed certificate of one run. The handshake, not an authority, vouches for it."""

import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding


class Certificate(NamedTuple):
    der: bytes
    tls: ssl.SSLContext


def fresh_certificate() -> Certificate:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "spellproof miner")])
    now = datetime.now(UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now,
        not_valid_after=now + timedelta(days=3650),
    ).sign(key, hashes.SHA256())
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.minimum_version = ssl.TLSVersion.TLSv1_3
    with tempfile.NamedTemporaryFile() as chain:  # ssl loads keys from files only
        form = serialization.PrivateFormat.PKCS8
        chain.write(key.private_bytes(Encoding.PEM, form, serialization.NoEncryption()))
        chain.write(certificate.public_bytes(Encoding.PEM))
        chain.flush()
        tls.load_cert_chain(chain.name)
    return Certificate(certificate.public_bytes(Encoding.DER), tls)

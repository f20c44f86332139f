"""Text in, text out: nothing here opens a socket."""

import pytest

from spellproof.chain.endpoints import public_endpoint

NOT_PUBLIC = """
    0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.255.0.9 169.254.169.254
    168.63.129.16 172.16.0.1 172.31.255.255 192.0.0.192 192.0.2.1 192.88.99.1 192.168.1.1
    198.18.0.1 203.0.113.7 224.0.0.1 239.1.1.1 240.0.0.1 255.255.255.255
    [::] [::1] [::127.0.0.1] [::ffff:127.0.0.1] [::ffff:10.0.0.1] [::ffff:11.0.0.1] [::ffff:0:a00:1]
    [64:ff9b::a00:1] [64:ff9b:1::1] [100::1] [2001::1] [2001:db8::1] [2002:7f00:1::1] [3fff::1]
    [2a00::5efe:10.0.0.1] [2a00::200:5efe:10.0.0.1]
    [fc00::1] [fd00:ec2::254] [fe80::1] [fec0::1] [ff02::1] [ff0e::1] [2a00::1%eth0]
"""


@pytest.mark.parametrize("host", NOT_PUBLIC.split())
def test_address_off_the_open_internet_is_refused(host):
    with pytest.raises(ValueError, match="not a public address"):
        public_endpoint(f"{host}:8091")


@pytest.mark.parametrize(
    "host", ["localhost", "2130706433", "0x7f.1", "0177.0.0.1", "127.1", "::1", "[11.0.0.1]", ""]
)
def test_name_or_other_spelling_is_refused(host):
    with pytest.raises(ValueError, match="IP:PORT"):
        public_endpoint(f"{host}:8091")


@pytest.mark.parametrize("port", ["0", "65536", "-1", "", "80/x"])
def test_impossible_port_is_refused(port):
    with pytest.raises(ValueError, match="port"):
        public_endpoint(f"11.0.0.1:{port}")


def test_public_endpoint_is_written_as_the_chain_writes_it():
    assert public_endpoint("172.32.0.1:443") == "172.32.0.1:443"
    assert public_endpoint("[2A00:0:0::01]:08091") == "[2a00::1]:8091"

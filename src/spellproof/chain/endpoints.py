"""Which addresses from a chain may be dialled. Anyone who registers can publish any address."""

from ipaddress import IPv4Address, IPv6Address, ip_network

# Stated here because what `is_global` covers differs between patch releases of Python.
_GLOBAL_UNICAST = ip_network("2000::/3")  # leaves out IPv4-mapped, NAT64 and site-local forms
_SPECIAL = [
    ip_network("192.0.0.0/24"),  # protocol assignments
    ip_network("192.88.99.0/24"),  # 6to4 relays
    ip_network("168.63.129.16/32"),  # public in form, but Azure's host answers on it
    ip_network("2001::/23"),  # protocol assignments, with Teredo, which wraps an IPv4 address
    ip_network("2002::/16"),  # 6to4, which does too
    ip_network("3fff::/20"),  # documentation
]
# Under any prefix, these mark the last four bytes as an IPv4 address to tunnel to.
_ISATAP = (bytes.fromhex("00005efe"), bytes.fromhex("02005efe"))


def public_endpoint(text: str) -> str:
    """`IP:PORT` as the chain writes it. Raises `ValueError` unless it is on the open internet."""
    host, _, port = text.rpartition(":")
    try:
        bracketed = host.startswith("[") and host.endswith("]")
        ip = IPv6Address(host[1:-1]) if bracketed else IPv4Address(host)
    except ValueError:
        raise ValueError("an endpoint is IP:PORT or [IPv6]:PORT; a chain holds no names") from None
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError("a port lies between 1 and 65535")
    if not _is_public(ip):
        raise ValueError(f"{ip} is not a public address")
    return f"[{ip}]:{int(port)}" if bracketed else f"{ip}:{int(port)}"


def _is_public(ip: IPv4Address | IPv6Address) -> bool:
    if isinstance(ip, IPv6Address) and (
        ip.scope_id or ip not in _GLOBAL_UNICAST or ip.packed[8:12] in _ISATAP
    ):
        return False
    return ip.is_global and not ip.is_multicast and not any(ip in each for each in _SPECIAL)

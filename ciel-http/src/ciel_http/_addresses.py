"""What an IP address is, however it is spelt. No I/O."""

import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

Address = IPv4Address | IPv6Address

_CARRY_IPV4 = [ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96")]  # mapped; NAT64
_GLOBAL_UNICAST = ip_network("2000::/3")
# Which of these `is_global` accepts depends on the Python release.
_SPECIAL = [
    ip_network(network)
    for network in ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20")
]
_METADATA = [  # where clouds hand out a machine's credentials
    ip_network(network)
    for network in (
        *("169.254.0.0/16", "100.100.100.200", "168.63.129.16", "192.0.0.192"),
        *("fe80::/10", "fd00:ec2::/32", "fd20:ce::254"),
    )
]


def parse_address(host: str) -> Address | None:
    """The address that `host` spells, also as `0x7f.1` or `2130706433`; None for a name."""
    with suppress(ValueError):
        address = ip_address(host.strip("[]").partition("%")[0])
        if any(address in network for network in _CARRY_IPV4):
            return IPv4Address(address.packed[-4:])
        return address
    with suppress(OSError, ValueError):
        return IPv4Address(socket.inet_aton(host.rstrip(".")))
    return None


def is_metadata(address: Address) -> bool:
    return any(address in network for network in _METADATA)


def is_public(address: Address) -> bool:
    return (
        address.is_global
        and not address.is_multicast
        and (address.version == 4 or address in _GLOBAL_UNICAST)
        and not any(address in network for network in _SPECIAL)
        and not is_metadata(address)
    )

"""The address and host rules, as pure functions: nothing here opens a connection."""

from ipaddress import IPv4Address

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from ciel_http import HttpSettings

DEFAULT = HttpSettings()
METADATA = ["169.254.169.254", "100.100.100.200", "168.63.129.16", "fd00:ec2::254", "fe80::1%eth0"]
NOT_PUBLIC = """
    127.0.0.1 127.1 0x7f.1 0177.0.0.1 2130706433 127.0.0.1. 0 0.0.0.0 10.0.0.1 172.16.0.1
    192.168.1.1 100.64.0.1 192.0.0.8 192.0.2.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 [::1] 0:0:0:0:0:0:0:1 ::ffff:127.0.0.1 ::ffff:7f00:1 ::127.0.0.1 ::ffff:0:7f00:1
    64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1 fc00::1 fec0::1 ff0e::1
"""


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_addresses_that_need_allow_private(address):
    assert not DEFAULT.allows_address(address)
    assert HttpSettings(allow_private=True).allows_address(address)


@pytest.mark.parametrize("address", ["8.8.8.8", "172.32.0.1", "2606:4700::1", "64:ff9b::8.8.8.8"])
def test_public_addresses(address):
    assert DEFAULT.allows_address(address)


@pytest.mark.parametrize("address", METADATA)
def test_cloud_metadata_must_be_listed_to_be_allowed(address):
    assert not DEFAULT.allows_address(address)
    assert not HttpSettings(allow_private=True).allows_address(address)
    assert HttpSettings(allow_private=[address.partition("%")[0]]).allows_address(address)


@given(st.integers(0, 2**32 - 1) | st.integers(10 << 24, 11 << 24))
def test_every_spelling_of_an_address_gets_one_verdict(number):
    address = IPv4Address(number)
    octal = ".".join(f"0{part:o}" for part in address.packed)
    spellings = [str(number), hex(number), octal, f"::ffff:{address}", f"64:ff9b::{address}"]
    denying = HttpSettings(allow_private=True, deny_hosts=[str(address)])
    for spelling in spellings:
        assert DEFAULT.allows_address(spelling) == DEFAULT.allows_address(str(address))
        assert not denying.allows_address(spelling)
        assert not denying.allows_host(spelling)


@given(st.text().map(lambda text: f"name{text}"))
def test_what_is_not_an_address_is_refused(text):
    assert not HttpSettings(allow_private=True).allows_address(text)


@pytest.mark.parametrize(
    ("host", "allowed"),
    [
        ("example.com", True),
        ("EXAMPLE.com.", True),
        ("www.example.com", False),
        ("example.com.evil.test", False),
        ("a.b.example.org", True),
        ("example.org", False),
        ("notexample.org", False),
        ("admin.example.org", False),
        ("x.Admin.example.org.", False),
        ("xn--espaa-rta.test", True),
    ],
)
def test_host_lists(host, allowed):
    settings = HttpSettings(
        allow_hosts=["Example.com", "*.example.org", "españa.test"],
        deny_hosts=["admin.example.org"],
    )
    assert settings.allows_host(host) is allowed


def test_an_empty_allow_list_allows_nothing():
    assert DEFAULT.allows_host("example.com")
    assert not HttpSettings(allow_hosts=[]).allows_host("example.com")


@pytest.mark.parametrize(
    ("settings", "mend"),
    [
        ({"deny_hosts": ["https://example.com/"]}, "a host alone"),
        ({"deny_hosts": ["example.com:443"]}, "a host alone"),
        ({"deny_hosts": ["10.0.0.0/8"]}, "a host alone"),
        ({"headers": {"*.example.com": {"A": "b"}}}, "one host"),
        ({"headers": {"example.com": {"A": "b\nC: d"}}}, "one line"),
        ({"proxy": "proxy.example.com"}, "give a URL"),
    ],
)
def test_a_rule_that_would_never_apply_is_an_error(settings, mend):
    with pytest.raises(ValidationError, match=mend):
        HttpSettings(**settings)

"""The rules of `from_urls`, as pure functions. Nothing here connects or resolves a name."""

from ipaddress import IPv6Address
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imgparquet._sources.urls.rules import is_public, opt_out, seconds_to_wait, storable_text, storable_url


def test_only_addresses_of_the_open_internet_are_public():
    private = """127.0.0.1 127.9.9.9 0.0.0.0 10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 169.254.169.254
        100.64.0.1 100.100.100.200 192.0.0.192 168.63.129.16 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
        :: ::1 fe80::1 fe80::1%eth0 fc00::1 fd00:ec2::254 fec0::1 ff02::1 ff0e::1 2001:db8::1 2001::1
        ::ffff:127.0.0.1 ::127.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:a9fe:a9fe::1"""
    public = "8.8.8.8 172.32.0.1 169.255.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808"
    assert list(filter(is_public, (private + " " + public).split())) == public.split()


@given(st.ip_addresses(v=4) | st.ip_addresses(network="10.0.0.0/8"))
def test_wrapping_an_address_changes_nothing(address):
    for wrapped in (
        0xFFFF << 32 | int(address),
        0x64FF9B << 96 | int(address),
        0x2002 << 112 | int(address) << 80,
    ):
        assert is_public(str(IPv6Address(wrapped))) == is_public(str(address))


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("https://me:p@ss@h/a@2x.jpg", "https://h/a@2x.jpg"),
        (
            "https://h/a?X-Amz-Date=1&X-Amz-Credential=c&versionId=3&X-Amz-Signature=s",
            "https://h/a?versionId=3",
        ),
        ("https://h/a?AWSAccessKeyId=k&Expires=1&Signature=s", "https://h/a"),
        ("https://h/a?sv=1&se=2&sp=r&sig=s", "https://h/a"),
        ("https://h/a?alt=media&token=t#access_token=t", "https://h/a?alt=media"),
        ("https://h/a?w=1&amp;X-Goog-Signature=s", "https://h/a?w=1"),
        (f"https://h/?u={quote('https://i/a?sig=s', safe='')}&w=2", "https://h/?u=https%3A%2F%2Fi%2Fa&w=2"),
        ("https://h/?u=https://i/a?sig=s", "https://h/?u=https://i/a"),
        ("https://h/a?id=5&se=2&design=x&key=k&&token#top",) * 2,
        ("https://h/a?",) * 2,
        ("https://h:8080/a@2x.jpg",) * 2,
        ("https://me:pa/ss@h/a", "https://h/a"),
    ],
)
def test_secrets_go_and_what_names_the_image_stays(given, stored):
    assert storable_url(given) == stored
    assert storable_text(f'{{"url": "{given}"}} a/b') == f'{{"url": "{stored}"}} a/b'


@given(st.lists(st.tuples(st.sampled_from(["w", "id", "name"]), st.text())), st.integers(0, 9), st.text())
def test_a_signature_is_stripped_wherever_it_stands(pairs, position, any_text):
    parameters = [f"{name}={quote(value, safe='')}" for name, value in pairs]
    signed = [*parameters[:position], "Signature=secret", *parameters[position:]]
    assert storable_url(f"http://u:p@h/a?{'&'.join(signed)}") == f"http://h/a?{'&'.join(parameters)}".rstrip(
        "?"
    )
    assert len(storable_text(any_text)) <= len(any_text)


@pytest.mark.parametrize(
    ("headers", "directive"),
    [
        (["noindex", "nofollow, NoAI"], "noai"),
        (["noindex noimageai"], "noimageai"),
        (["otherbot: noindex, noai"], None),
        (["otherbot: noindex, imgparquet: noai"], "noai"),
        (["otherbot: noindex", "noai"], "noai"),
        (["unavailable_after: Fri, 25 Jun 2010 15:00:00 PST, noai"], "noai"),
        (["noindex, noarchive, noaim"], None),
    ],
)
def test_an_opt_out_counts_unless_it_is_for_another_agent(headers, directive):
    assert opt_out(headers) == directive


@given(st.text())
def test_retry_after_is_seconds_or_a_date(anything):
    assert seconds_to_wait(" 7", 0) == seconds_to_wait("Thu, 01 Jan 1970 00:01:00 GMT", 53) == 7
    assert seconds_to_wait(anything, 0) >= 0

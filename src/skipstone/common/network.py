"""Recognizes loopback hosts, to which a password may be sent without encryption."""

from contextlib import suppress
from ipaddress import ip_address


def is_loopback(host: str) -> bool:
    """Whether the host is `localhost` or a loopback address. No name is resolved."""
    with suppress(ValueError):
        return ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"

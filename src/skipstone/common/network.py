"""Which hosts are this machine, so that a password may go to them in the clear."""

from contextlib import suppress
from ipaddress import ip_address


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"

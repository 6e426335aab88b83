"""Limits on how many gRPC calls, and how many bytes of messages, the server gets at once.

The relay, the proxy in front of the Flight server, has one budget for the connections that have not
logged in yet, and one for all the others.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

BUSY = "The server has too many calls or large messages at once. Try again"
_SMALL_MESSAGE = 64 << 10
"""A charge up to this size counts as no bytes, so that large calls cannot crowd out small ones."""


class Call(Protocol):
    """An open gRPC call, as a budget sees it."""

    def refuse(self, reason: str) -> None:
        """End the call with this error, and release it from its budget."""


@dataclass
class Budget:
    """A limit on a group of open calls: their number, and the bytes held for them in the server.

    Before a login, the oldest calls are evicted to make room, so that calls which are left hanging
    lock nobody out. All their messages count, since the server may read none of them.

    After a login, the newest call is refused instead. Only a call's largest message counts, since
    the server consumes its messages one by one.

    Attributes:
        calls: The bytes charged to each open call, oldest call first.
        used: The total of those charges, without the small ones.
    """

    max_calls: int
    max_bytes: int
    is_before_login: bool
    calls: dict[Call, int] = field(default_factory=dict)
    used: int = 0

    def admit(self, call: Call) -> bool:
        """Add a call, and return whether there is room for it. If not, the caller refuses it."""
        if len(self.calls) >= self.max_calls and self.is_before_login:
            next(iter(self.calls)).refuse(BUSY)
        self.calls[call] = 0
        return len(self.calls) <= self.max_calls

    def charge(self, call: Call, size: int) -> bool:
        """Count a message of `size` bytes, and return whether there is room for it."""
        old = self.calls[call]
        new = min(old + size, self.max_bytes) if self.is_before_login else max(old, size)
        self.calls[call] = new
        self.used += _counted(new) - _counted(old)
        if self.used > self.max_bytes and self.is_before_login:
            for other, charged in list(self.calls.items()):
                if self.used > self.max_bytes and other is not call and _counted(charged):
                    other.refuse(BUSY)
        return self.used <= self.max_bytes

    def release(self, call: Call) -> None:
        self.used -= _counted(self.calls.pop(call, 0))


def _counted(size: int) -> int:
    return size if size > _SMALL_MESSAGE else 0

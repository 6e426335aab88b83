"""How many calls, and how many bytes of their messages, the server is given at once."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

BUSY = "The server has too many calls or large messages at once. Try again"
_SMALL_MESSAGE = 64 << 10
"""A call that has sent no more counts only among the calls, so large ones cannot crowd it out."""


class Call(Protocol):
    def refuse(self, why: str) -> None:
        """End the call with this error, and release it from its budget."""


@dataclass
class Budget:
    """Bounds a group of open calls: their number, and the bytes that the server may hold for them.

    Before a login, the oldest calls make room, so that calls which are left hanging lock nobody
    out. All their messages count, since the server may read none of them. After a login, the newest
    call is refused, and only a call's largest message counts, since the server takes them in turn.
    """

    most_calls: int
    most_bytes: int
    is_before_login: bool
    calls: dict[Call, int] = field(default_factory=dict)
    used: int = 0

    def admit(self, call: Call) -> bool:
        if len(self.calls) >= self.most_calls and self.is_before_login:
            next(iter(self.calls)).refuse(BUSY)
        self.calls[call] = 0
        return len(self.calls) <= self.most_calls

    def charge(self, call: Call, size: int) -> bool:
        old = self.calls[call]
        new = min(old + size, self.most_bytes) if self.is_before_login else max(old, size)
        self.calls[call] = new
        self.used += _counted(new) - _counted(old)
        if self.used > self.most_bytes and self.is_before_login:
            for other, held in list(self.calls.items()):
                if self.used > self.most_bytes and other is not call and _counted(held):
                    other.refuse(BUSY)
        return self.used <= self.most_bytes

    def release(self, call: Call) -> None:
        self.used -= _counted(self.calls.pop(call, 0))


def _counted(size: int) -> int:
    return size if size > _SMALL_MESSAGE else 0

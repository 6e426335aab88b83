"""Keeps a forked child from using or destroying what its parent has open.

The child gets copies of its parent's objects, but none of its threads. Destroying such a copy can
crash the child, as DuckDB joins threads that are not there, or delete files that the parent needs.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from skipstone.errors import InterfaceError, OperationalError

T = TypeVar("T")

_protected: WeakValueDictionary[int, object] = WeakValueDictionary()
_held_during_forks: list[list[object]] = []


class OwningProcess:
    """Remembers the process that made an object. Only that process may use it or clear it up."""

    def __init__(self) -> None:
        self._process = os.getpid()

    @property
    def is_this_process(self) -> bool:
        return os.getpid() == self._process

    def check(self) -> None:
        """Raise InterfaceError if this is a fork of the owning process."""
        if os.getpid() != self._process:
            raise InterfaceError(
                "A connection and its results belong to the process that opened it, and this is a "
                "fork of that. Call skipstone.connect() in this process."
            )

    def run(self, action: Callable[..., object], *arguments: object) -> None:
        """Call the action, unless this is a fork."""
        if self.is_this_process:
            action(*arguments)


class ForkUnsafe:
    """A guard for a library that would hang in a fork, since its threads are missing there.

    Args:
        name: What the error message calls the library.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._users: WeakKeyDictionary[object, OwningProcess] = WeakKeyDictionary()

    def use(self, user: object = None) -> None:
        """Record that this process uses the library. Raise if it was forked during a use.

        The use lasts until `stop_using(user)`, or for ever if no `user` is given.
        """
        if not all(owner.is_this_process for owner in self._users.copy().values()):
            raise OperationalError(
                f"{self._name} does not work in a fork of a process that has used it. Start this "
                'process in another way, as with multiprocessing.get_context("spawn").'
            )
        self._users[user or self] = OwningProcess()

    def stop_using(self, user: object) -> None:
        self._users.pop(user, None)


def never_destroy_in_forks(value: T) -> T:
    """Return the value, and keep it alive for ever in each child that is forked while it exists."""
    _protected[id(value)] = value
    return value


def _before_fork() -> None:
    # Take the references now: a child drops the other threads' locals before its own hook runs.
    _held_during_forks.append([reference() for reference in _protected.valuerefs()])


def _in_child() -> None:
    import ctypes

    # Leak a reference, since an ordinary one would be dropped as the interpreter ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_held_during_forks.copy()))
    _held_during_forks.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=_held_during_forks.pop, after_in_child=_in_child
)

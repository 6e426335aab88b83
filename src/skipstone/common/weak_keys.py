"""Lists the keys of a weak dictionary that several threads share."""

from typing import Any, TypeVar
from weakref import WeakKeyDictionary

Key = TypeVar("Key")


def live_keys(mapping: WeakKeyDictionary[Key, Any]) -> list[Key]:
    """Return the keys. Unlike iterating, this is safe while other threads add some."""
    return [key for reference in mapping.keyrefs() if (key := reference()) is not None]

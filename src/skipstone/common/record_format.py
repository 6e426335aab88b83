"""Declarations of how objects are stored, so that the stored format does not follow Python's names.

    POINT = RecordFormat(Point, "x", "y", Stored("colour", attribute="color"))
    POINT.write(Point(1, 2, "red"))  # {"x": 1, "y": 2, "colour": "red"}

A declaration must account for every field of its class. So a field that is added or renamed fails
at import, and cannot change or drop stored data in silence.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

_T = TypeVar("_T")


class Codec(NamedTuple):
    """Converts a value to its stored form, and back. Neither function is given None."""

    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


class Stored(NamedTuple):
    """One stored field. `attribute` is its name in Python, if that differs from `name`."""

    name: str
    codec: Codec | None = None
    attribute: str | None = None


class RecordFormat(Generic[_T]):
    """The stored fields of a dataclass or named tuple, in their order.

    Args:
        fields: Each field. A bare name is stored as it is, and is the attribute's name too.
        unstored: The attributes that are stored elsewhere, or not at all.
    """

    def __init__(
        self, kind: type[_T], *fields: str | Stored, unstored: Collection[str] = ()
    ) -> None:
        declared = (Stored(each) if isinstance(each, str) else each for each in fields)
        self._kind = kind
        self._attributes = {each.name: each.attribute or each.name for each in declared}
        self._codecs = [(f.name, f.codec) for f in fields if isinstance(f, Stored) and f.codec]
        own = getattr(kind, "_fields", None) or vars(kind)["__dataclass_fields__"]
        if unmatched := {*self._attributes.values(), *unstored}.symmetric_difference(own):
            raise TypeError(f"{kind.__name__} and its stored format differ in {sorted(unmatched)}.")

    def write(self, value: _T) -> dict[str, Any]:
        record = {name: getattr(value, attribute) for name, attribute in self._attributes.items()}
        for name, codec in self._codecs:
            if record[name] is not None:
                record[name] = codec.write(record[name])
        return record

    def read(self, record: Mapping[str, Any]) -> _T:
        """Make the object. A field that the record lacks, as an older one may, gets its default."""
        values = {own: record[name] for name, own in self._attributes.items() if name in record}
        for name, codec in self._codecs:
            if (stored := record.get(name)) is not None:
                values[self._attributes[name]] = codec.read(stored)
        return self._kind(**values)

    @property
    def as_object(self) -> Codec:
        """The codec for a JSON object of the fields."""
        return Codec(self.write, self.read)

    @property
    def as_array(self) -> Codec:
        """The codec for a JSON array of the fields' values. Later fields may be missing."""
        return Codec(
            lambda value: list(self.write(value).values()),
            lambda items: self.read(dict(zip(self._attributes, items, strict=False))),
        )


def sequence_of(item: Codec, kind: Callable[[Any], Any] = tuple) -> Codec:
    """The codec for a JSON array that is read as a `kind` of such items."""
    return Codec(
        lambda values: list(map(item.write, values)), lambda items: kind(map(item.read, items))
    )


def mapping_of(item: Codec) -> Codec:
    """The codec for a JSON object whose values are such items."""
    return Codec(
        lambda values: {key: item.write(each) for key, each in values.items()},
        lambda items: {key: item.read(each) for key, each in items.items()},
    )


def as_json_text(inner: Codec) -> Codec:
    """The codec for the text of the JSON that `inner` gives."""
    return Codec(
        lambda value: json.dumps(inner.write(value), separators=(",", ":")),
        lambda text: inner.read(json.loads(text)),
    )


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


TUPLES = Codec(lambda value: value, _tuples)
"""For plain values in tuples, at any depth, which JSON has as arrays."""

"""Sends a result: its description, and then its rows, all at once or some at a time."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from skipstone.engine.cursor import Columns
from skipstone.engine.results import Rows
from skipstone.server.postgres.messages import INT16, INT32, NULL, Channel, message, string
from skipstone.server.postgres.sqlstates import PROTOCOL_VIOLATION, ProtocolError
from skipstone.server.postgres.values import row_messages
from skipstone.server.postgres.values.encoders import Encoder, encoder_for
from skipstone.server.postgres.values.encoding_sql import as_binary, as_text
from skipstone.server.postgres.values.pg_types import modifier_of, pg_type_of
from skipstone.server.requests import IsCancelled
from skipstone.server.results import PendingResult
from skipstone.server.session import ServerSession

Frame = Callable[[Sequence[pa.Array]], pa.Array]
"""Makes a message of each row, from columns of encoded values."""

_FIELD = struct.Struct(">ihihih")


def formats_for(codes: Sequence[int], count: int) -> list[bool]:
    """Return whether each of `count` values is binary. One code is for all, and none means text."""
    if len(codes) not in (0, 1, count) or not {*codes} <= {0, 1}:
        raise ProtocolError(PROTOCOL_VIOLATION, f"The formats do not fit {count} values.")
    return list(map(bool, codes)) if len(codes) == count else [any(codes)] * count


class ResultFormat:
    """The columns of a result, and the format in which each is sent.

    Attributes:
        shape: The OIDs of the columns' types, by which a client decodes the rows.
    """

    def __init__(self, columns: Columns, codes: Sequence[int]) -> None:
        self.columns, self.are_binary = columns, formats_for(codes, len(columns))
        self.shape = [pg_type_of(type_).oid for _, type_ in columns]
        self._fields = list(zip(columns, self.are_binary, strict=True))

    @cached_property
    def description(self) -> bytes:
        """The RowDescription message."""
        parts = [INT16.pack(len(self.columns))]
        for (name, type_), is_binary in self._fields:
            sent = pg_type_of(type_)
            field = _FIELD.pack(0, 0, sent.oid, sent.size, modifier_of(type_), is_binary)
            parts += [string(name), field]
        return message(b"T", *parts)

    @cached_property
    def select_list(self) -> str:
        """The SQL that encodes the columns, which it names #1, #2 and so on."""
        return ", ".join(
            f'{(as_binary if is_binary else as_text)(f"#{at}", type_)} AS "{at}"'
            for at, ((_, type_), is_binary) in enumerate(self._fields, 1)
        )

    def few_messages(self, rows: Rows) -> list[bytes] | None:
        """Return the DataRow messages, or None unless they are quicker to make without SQL."""
        if (encoders := self._encoders) is None or (tuples := rows.few_tuples()) is None:
            return None
        count, messages = INT16.pack(len(encoders)), []
        for row in tuples:
            parts = [count]
            for encode, value in zip(encoders, row, strict=True):
                parts += (NULL,) if value is None else (INT32.pack(len(d := encode(value))), d)
            messages.append(message(b"D", *parts))
        return messages

    @cached_property
    def _encoders(self) -> list[Encoder] | None:
        found = [encoder_for(type_, is_binary) for (_, type_), is_binary in self._fields]
        return None if None in found else list(filter(None, found))


class RowSender:
    """The rows of a result that have yet to be sent. Make it within the request that ran the query.

    Args:
        seconds: The time that the statement has run so far.
        frame: Makes the messages, if they are not to be DataRow messages.
    """

    def __init__(
        self,
        session: ServerSession,
        rows: Rows,
        form: ResultFormat,
        seconds: float,
        frame: Frame | None = None,
    ) -> None:
        self.form, self._session = form, session
        self._frame = frame or (lambda columns: row_messages.with_lengths(b"D", columns))
        self._pending: PendingResult | None = None
        self._ready: Any = None if frame else form.few_messages(rows)
        if self._ready is None:
            reader, self._ready = rows.project(form.select_list), []
            self._pending = session.results.add(PendingResult(rows, reader, True, seconds))

    def send(self, channel: Channel, limit: int | None, is_cancelled: IsCancelled) -> int:
        """Send up to `limit` rows, or with None all that are left. Return their number."""
        count, batches = 0, self._batches(is_cancelled)
        while count != limit and (len(ready := self._ready) or len(ready := next(batches, ()))):
            part = ready[: None if limit is None else limit - count]
            channel.send(b"".join(part) if type(part) is list else row_messages.data_of(part))
            self._ready, count = ready[len(part) :], count + len(part)
        return count

    def close(self) -> None:
        if self._pending:
            self._session.results.drop(self._pending.ticket)
        self._pending, self._ready = None, []

    def _batches(self, is_cancelled: IsCancelled) -> Iterator[pa.Array]:
        if self._pending:
            for batch in self._session.batches(self._pending, is_cancelled):
                if batch.num_rows:
                    yield self._frame(batch.columns)
            self.close()

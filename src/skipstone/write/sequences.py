"""Gives out the values of sequences, to DuckDB and to small inserts.

A connection *reserves* a run of positions in the catalog, and then gives their values out from
memory. Runs double in length, so a busy writer seldom waits for the catalog. What is left of a run
is given back at the end if no other has been reserved since, and is otherwise a gap.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from skipstone.catalog.admin import sequence_counters
from skipstone.common.arrays import int64_array
from skipstone.engine.engine import Engine
from skipstone.errors import ConflictError, DataError, Error, ProgrammingError
from skipstone.model.schema.schema_objects import ObjectKind, Progression
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.state.snapshot import Definitions
from skipstone.sql.codegen import sequence_calls
from skipstone.sql.parser.script import parse_name
from skipstone.table.lake import Lake

_LONGEST_RUN, _CALLS_AHEAD = 1 << 20, 256
_SMALL_SHARE = 1024  # at most this part of a sequence's values is reserved ahead
_MOST_POSITIONS = 2**63 - 1


@dataclass
class _Reservation:
    """What one connection holds of one sequence."""

    positions: range = range(0)
    drawn: int = 0
    last_value: int | None = None


class Sequences:
    """One connection's reservations. Threads may share it.

    Attributes:
        draws: How often values have been drawn.
        namespace: That of the latest statement, for the calls that have a name and no handle.
    """

    def __init__(self, lake: Lake) -> None:
        self.draws = 0
        self.namespace = Namespace(Definitions())
        self._lake = lake
        self._enabling, self._is_enabled = threading.Lock(), False
        self._reservations: dict[str, _Reservation] = {}
        self._lock, self._locked_statements = threading.Lock(), list[None]()

    def enable(self, engine: Engine) -> None:
        """Let the engine's SQL call the functions of `sequence_calls`, if it cannot yet."""
        bodies: dict[str, tuple[Callable[..., object], list[str]]] = {
            "nextval": (self._nextval, ["VARCHAR"]),
            "currval": (self._currval, ["VARCHAR"]),
            "setval": (self._setval, ["VARCHAR", "BIGINT", "BOOLEAN"]),
        }
        with self._enabling:
            if self._is_enabled:
                return
            for name, (body, types) in bodies.items():
                if (own := sequence_calls.FUNCTIONS[name]) not in engine.python_functions:
                    engine.create_function(
                        own, body, types, "BIGINT", type="arrow", side_effects=True
                    )
            with engine.cursor() as cursor:
                for statement in sequence_calls.MACROS:
                    cursor.run(statement)
            self._is_enabled = True

    def draw(self, id_: str, name: str, progression: Progression, count: int) -> np.ndarray:
        """Return the next values of a sequence."""
        with self._lock:
            self.draws += 1
            own = self._reservations.setdefault(id_, _Reservation())
            held = own.positions[:count]
            runs, rest = [held], own.positions[count:]
            if lacking := count - len(held):
                size = 0 if progression.cycles else _ahead(own, progression, count)
                new = self._update(id_, lambda taken: min(taken + lacking + size, _MOST_POSITIONS))
                runs, rest = [held, range(new.start, new.start + lacking)], new[lacking:]
            own.positions, own.drawn = rest, own.drawn + count
            laps = (lap for run in runs for lap in progression.values(run, name))
            values = np.concatenate([np.arange(len(e)) * e.step + e.start for e in laps])
            own.last_value = values.item(-1)
            return values

    @contextmanager
    def under_write_lock(self) -> Iterator[None]:
        """Wrap a statement that holds the write lock, for which a reservation would wait."""
        self._locked_statements.append(None)
        try:
            yield
        finally:
            self._locked_statements.pop()

    def give_back(self) -> None:
        """Return the unused positions, wherever no later ones have been reserved."""
        with self._lock, suppress(Error):
            for id_, own in self._reservations.items():
                unused, own.positions = own.positions, range(0)
                if unused:
                    self._update(id_, partial(_taking_back, unused))

    def _update(self, id_: str, new_count: Callable[[int], int], least: int = 0) -> range:
        self._lake.check_writable()
        if self._locked_statements:
            raise ConflictError("Other writers kept this statement from a sequence.")
        return sequence_counters.update(self._lake.catalog.database, id_, new_count, least)

    def _sequence(self, texts: pa.ChunkedArray) -> tuple[str, str, Progression]:
        """Return the id, the name and the values of the sequence that a call is given."""
        [text, *others] = texts.unique().to_pylist()
        if others:
            raise ProgrammingError("The name of a sequence must be a constant.")
        if (name := text.removeprefix(sequence_calls.BY_NAME)) == text:
            return sequence_calls.read_handle(text)
        sequence = self.namespace.object(ObjectKind.SEQUENCE, parse_name(name))
        assert sequence.progression is not None
        return sequence.id, sequence.name, sequence.progression

    def _nextval(self, names: pa.ChunkedArray) -> pa.Array:
        return int64_array(self.draw(*self._sequence(names), len(names)))

    def _currval(self, names: pa.ChunkedArray) -> pa.Array:
        id_, name, _ = self._sequence(names)
        if (value := self._reservations.get(id_, _Reservation()).last_value) is None:
            raise DataError(f'This connection has not yet drawn from the sequence "{name}".')
        return int64_array(np.full(len(names), value))

    def _setval(
        self, names: pa.ChunkedArray, values: pa.ChunkedArray, are_called: pa.ChunkedArray
    ) -> pa.ChunkedArray:
        """Move a sequence on to each value. One that it has passed already changes nothing."""
        id_, name, (start, increment, least, greatest, _) = self._sequence(names)
        for value, is_called in zip(values.to_pylist(), are_called.to_pylist(), strict=True):
            if not least <= value <= greatest:
                raise DataError(f'{value} is out of the range of the sequence "{name}".')
            steps, remainder = divmod(value - start, increment)
            wanted = min(steps + bool(is_called or remainder), _MOST_POSITIONS)
            with self._lock:
                own = self._reservations.setdefault(id_, _Reservation())
                self._update(id_, lambda taken: taken, least=wanted)
                own.positions = range(max(own.positions.start, wanted), own.positions.stop)
                own.last_value = value
        return values


def _ahead(own: _Reservation, progression: Progression, count: int) -> int:
    """Return how many positions to reserve beyond those that are needed now."""
    share = abs(progression.first_lap[-1] - progression.start) // abs(progression.increment)
    return min(own.drawn, count * _CALLS_AHEAD, _LONGEST_RUN, share // _SMALL_SHARE)


def _taking_back(unused: range, taken: int) -> int:
    return unused.start if taken == unused.stop else taken

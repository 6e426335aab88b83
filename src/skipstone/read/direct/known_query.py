"""What the runs of a query in DuckDB have shown, so that later runs can be direct lookups."""

from __future__ import annotations

from typing import TYPE_CHECKING

from skipstone.engine.direct_rows import ResultHeader
from skipstone.engine.engine import Engine
from skipstone.engine.results import ArrowRows
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.analysis.analyzed_query import AnalyzedQuery
from skipstone.sql.lexer.parameters import Params

if TYPE_CHECKING:
    from skipstone.read.direct.join import DirectJoin
    from skipstone.read.direct.lookup import DirectLookup

_MAX_SIGNATURES = 64


class KnownQuery:
    """A query of a direct shape that has come before. It is the analysis's `direct_state`.

    Attributes:
        header: Describes its result, once DuckDB has given one.
    """

    def __init__(self) -> None:
        self.header: ResultHeader | None = None
        self._lookup: DirectLookup | DirectJoin | None = None
        self._signatures: set[object] = set()

    @staticmethod
    def of(analyzed: AnalyzedQuery) -> KnownQuery:
        known = analyzed.direct_state = analyzed.direct_state or KnownQuery()
        return known

    def note_run(self, params: Params, rows: ArrowRows) -> None:
        """Record that DuckDB has accepted the query with parameters of these types."""
        self.header = self.header or ResultHeader(rows)
        if len(self._signatures) < _MAX_SIGNATURES:
            self._signatures.add(_signature(params))

    def accepts(self, params: Params) -> bool:
        return _signature(params) in self._signatures

    def lookup(
        self, engine: Engine, snapshot: Snapshot, analyzed: AnalyzedQuery
    ) -> DirectLookup | DirectJoin:
        if self._lookup is None:
            from skipstone.read.direct.join import DirectJoin
            from skipstone.read.direct.lookup import DirectLookup

            shape, requests = analyzed.direct_shape, analyzed.requests
            assert shape is not None
            self._lookup = (
                DirectJoin(engine, shape, requests, snapshot.definitions)
                if shape.join_keys
                else DirectLookup(engine, shape, requests[0], snapshot.definitions)
            )
        return self._lookup


def _signature(params: Params) -> object:
    """Return the names and types of the parameters, and the type of each list's first item."""
    names, values = (params, params.values()) if isinstance(params, dict) else ((), params or ())
    types = (*names, *map(type, values))
    if list in types:
        return types, tuple(type(each[0]) for each in values if type(each) is list and each)
    return types

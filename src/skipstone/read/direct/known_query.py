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
    from skipstone.read.direct.lookup import DirectLookup

_MAX_SIGNATURES = 64


class KnownQuery:
    """A query of a direct shape that has come before. It is the analysis's `direct_state`.

    Attributes:
        header: Describes its result, once DuckDB has given one.
    """

    def __init__(self) -> None:
        self.header: ResultHeader | None = None
        self._lookup: DirectLookup | None = None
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

    def lookup(self, engine: Engine, snapshot: Snapshot, analyzed: AnalyzedQuery) -> DirectLookup:
        if self._lookup is None:
            from skipstone.read.direct.lookup import DirectLookup

            assert analyzed.direct_shape is not None
            [request] = analyzed.requests
            self._lookup = DirectLookup(
                engine, analyzed.direct_shape, request, snapshot.definitions
            )
        return self._lookup


def _signature(params: Params) -> object:
    if isinstance(params, dict):
        return (*params, *map(type, params.values()))
    return tuple(map(type, params or ()))

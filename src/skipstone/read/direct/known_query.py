"""What the runs of a query in DuckDB have shown, so that later runs can be direct lookups.

Every connection imports this module. The rest of the package, which is slow to import, is needed
only once such a query comes again.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from skipstone.engine.direct_rows import ResultHeader
from skipstone.engine.engine import Engine
from skipstone.engine.results import ArrowRows
from skipstone.model.state.snapshot import Definitions
from skipstone.plan.analysis.plan_cache import AnalyzedQuery
from skipstone.sql.lexer.parameters import Params

if TYPE_CHECKING:
    from skipstone.read.direct.lookup import DirectLookup

_MAX_SIGNATURES = 64


class KnownQuery:
    """A query of a direct shape that DuckDB has run. It is the analysis's `direct_state`."""

    def __init__(self, rows: ArrowRows) -> None:
        self.header = ResultHeader(rows)
        self.lookup: DirectLookup | None = None
        self._signatures: set[object] = set()

    @staticmethod
    def note_run(analyzed: AnalyzedQuery, params: Params, rows: ArrowRows) -> None:
        """Record that DuckDB has accepted the query with parameters of these types."""
        known = analyzed.direct_state = analyzed.direct_state or KnownQuery(rows)
        if len(known._signatures) < _MAX_SIGNATURES:
            known._signatures.add(_signature(params))

    def accepts(self, params: Params) -> bool:
        return _signature(params) in self._signatures


def plan_lookup(engine: Engine, definitions: Definitions, analyzed: AnalyzedQuery) -> DirectLookup:
    """Return the plan for a query that has a `direct_shape`."""
    from skipstone.read.direct.lookup import DirectLookup

    assert analyzed.direct_shape is not None
    [request] = analyzed.requests
    return DirectLookup(engine, analyzed.direct_shape, request, definitions.layouts(request.table))


def _signature(params: Params) -> object:
    if isinstance(params, dict):
        return (*params, *map(type, params.values()))
    return tuple(map(type, params or ()))

"""From a query's shape and values to the scan of each table reference."""

from collections.abc import Sequence
from contextlib import ExitStack

from skipstone.engine.link import Link
from skipstone.errors import DatabaseError
from skipstone.plan.binding import bind
from skipstone.plan.conditions import Condition
from skipstone.plan.operands import Values
from skipstone.plan.routing import Route
from skipstone.plan.shape import Shape
from skipstone.sql.projection import Projection
from skipstone.table.lake import Lake
from skipstone.table.scan import Scanner
from skipstone.table.sieve import Lookup


def conditions_of(
    shape: Shape, values: Values, binary_text: bool, link: Link, stack: ExitStack
) -> Sequence[Condition | None]:
    """The query must run on `link` before the `stack` is closed."""
    try:
        with ExitStack() as clock:
            if shape.reads_clock:
                # now() stands still in a transaction, so the query sees the same time.
                clock.enter_context(link.transaction())
            conditions = [
                bind(use.predicate, values, binary_text) if use.predicate else None
                for use in shape.uses
            ]
            stack.push(clock.pop_all())
    except DatabaseError:
        # A constant cannot be evaluated. If that matters, the query will say so.
        return [None] * len(shape.uses)
    return conditions


def scan_of(lake: Lake, scanner: Scanner, route: Route) -> str:
    use, contents, condition = route.use, route.contents, route.condition
    projection = use.projection
    if not use.columns:  # a query needs a column to count rows by, though it reads none
        projection = Projection(route.chosen.layout.columns[:1], use.id_names)
    layout, lookup = route.chosen.layout, None
    if contents.dead.count and layout.kind == "sorted" and _has_rival_runs(route):
        lookup = Lookup.of(condition, use.table, layout.key_columns[0])

    def scan(by: Scanner) -> str:
        log = lake.memtables.slices(use.table, contents.log, condition)
        return by.scan(projection, contents.dead, route.chosen.selections, log, lookup)

    return scan(scanner) if condition else scanner.all_rows(projection, contents, layout.id, scan)


def _has_rival_runs(route: Route) -> bool:
    """Reading a block's keys pays where it may rule out a file, or spare a test for each."""
    dead, selections = route.contents.dead, route.chosen.selections
    return bool(route.use.table.key) or sum(dead.count_in(each.cube) > 0 for each in selections) > 1

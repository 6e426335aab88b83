"""Cuts a plan into fragments wherever workers must exchange rows, and runs those as it goes.

A fragment is SQL whose input is divided into splits, which workers read separately. A stage is one
run of a fragment, and a task is some splits on one worker. A fragment with no splits ("single")
runs on the coordinator, which is the connection's own process.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from skipstone.cluster.plan import operators as op
from skipstone.cluster.plan.operators import Operator, columns_in
from skipstone.cluster.query.aggregates import aggregate
from skipstone.cluster.query.joins import join
from skipstone.cluster.scheduling.exchange import Exchange, StageOutput
from skipstone.cluster.tasks.fragments import Fragment, combine_fragments

_GROWTH = 4  # under a LIMIT with no order, each batch has this many times the splits of the last

Scans = Callable[[op.SourceScan], Fragment]


class Fragmenter:
    """Turns a plan into its last fragment, by running all the stages before that.

    It works from the leaves up. An operator that can work on each split alone, such as a filter,
    only wraps its source's SQL. For any other, the source is run and its rows are regrouped first,
    unless they already are where the operator needs them.

    Args:
        scans: Gives the fragment that reads a source.
    """

    def __init__(self, exchange: Exchange, scans: Scans) -> None:
        self._exchange, self._scans = exchange, scans
        self._ctes: dict[str, StageOutput] = {}

    def fragment(self, plan: Operator, needed: Collection[str] | None = None) -> Fragment:
        """Return a fragment for the plan's rows, with the `needed` columns or else with all."""
        wanted = set(plan.columns if needed is None else needed).intersection(plan.columns)
        fragment = self._fragment(plan, wanted).only(wanted)
        is_empty = not any(any(split.parts.values()) for split in fragment.splits or ())
        return replace(fragment, splits=None, keys=()) if is_empty else fragment

    def _fragment(self, plan: Operator, needed: set[str]) -> Fragment:
        match plan:
            case op.SourceScan():
                return self._scans(plan)
            case op.ConstantScan():
                return Fragment(plan.sql, plan.columns)
            case op.With():
                return self._with(plan, needed)
            case op.CteScan():
                return self._ctes[plan.name].fragment().renamed(plan.columns)
            case op.Filter():
                source = self.fragment(plan.source, needed | columns_in([plan.condition]))
                return source.followed_by(f"WHERE {plan.condition}")
            case op.Project():
                items = _items(plan, needed)
                return self.fragment(plan.source, columns_in(items.values())).select(items)
            case op.Lateral():
                source = self.fragment(plan.source, needed | columns_in([plan.join]))
                columns = [*source.columns, *plan.columns[len(plan.source.columns) :]]
                return replace(source.followed_by(plan.join), columns=columns)
            case op.Window():
                items = _items(plan, needed)
                source = self.fragment(plan.source, columns_in([*items.values(), *plan.keys]))
                return self._exchange.repartitioned(source, plan.keys).select(items)
            case op.Aggregate():
                used = columns_in([*plan.groups.values(), *(c.text for c in plan.calls.values())])
                return aggregate(self._exchange, plan, self.fragment(plan.source, used))
            case op.Distinct():
                return self._distinct(plan, needed)
            case op.Sort():
                return self._sort(plan, needed)
            case op.Join():
                used = needed | columns_in([plan.condition])
                left, right = self.fragment(plan.left, used), self.fragment(plan.right, used)
                return join(self._exchange, plan, left, right, needed)
            case op.SetOperation():
                return (
                    self._union(plan, needed)
                    if plan.kind == "UNION ALL"
                    else self._set_operation(plan)
                )

    def _with(self, plan: op.With, needed: set[str]) -> Fragment:
        """Run a CTE's definition once, and return the fragment of the body that reads it."""
        fragment, outer = self.fragment(plan.definition), self._ctes
        keys = [min(key.intersection(fragment.columns) or key) for key in fragment.keys]
        self._ctes = outer | {plan.name: self._exchange.store(fragment, keys, in_order=True)}
        body, self._ctes = self.fragment(plan.body, needed), outer
        return body

    def _distinct(self, plan: op.Distinct, needed: set[str]) -> Fragment:
        """Remove duplicates within each task, and again after a shuffle if they can span splits."""

        def first_rows(rows: Fragment) -> Fragment:
            order = f" ORDER BY {plan.order}" if plan.order else ""
            sql = f"SELECT DISTINCT ON ({', '.join(plan.keys)}) * FROM ({rows.sql}){order}"
            return replace(rows, sql=sql)

        source = self.fragment(plan.source, needed | columns_in([*plan.keys, plan.order]))
        if not source.is_partitioned_by(plan.keys):
            picks = not needed.issubset(plan.keys)  # whether it matters which duplicate is kept
            source = self._exchange.store(first_rows(source), plan.keys, in_order=picks).fragment()
        return replace(first_rows(source), is_ordered=False)

    def _sort(self, plan: op.Sort, needed: set[str]) -> Fragment:
        """Sort on the coordinator. Under a LIMIT, each task sends only its own first rows."""
        source = self.fragment(plan.source, needed | columns_in([plan.order]))
        order = f"ORDER BY {plan.order}" if plan.order else ""
        if plan.limit is None or source.is_single:
            source = self._exchange.gathered(source)
        else:
            rows = min(plan.limit + plan.offset, 2**62)
            tops = source.followed_by(f"{order} LIMIT {rows}")
            source = self._exchange.gathered(tops, False) if order else self._first_rows(tops, rows)
        limit = "" if plan.limit is None else f"LIMIT {plan.limit}"
        return source.followed_by(f"{order} {limit}" + f" OFFSET {plan.offset}" * bool(plan.offset))

    def _first_rows(self, fragment: Fragment, rows: int) -> Fragment:
        """Run ever larger batches of splits, in order, until they have given `rows` rows."""
        splits, count, outputs = fragment.splits or (), self._exchange.workers, list[StageOutput]()
        while not outputs or (splits and sum(each.rows for each in outputs) < rows):
            outputs.append(
                self._exchange.store(replace(fragment, splits=splits[:count]), in_order=True)
            )
            splits, count = splits[count:], count * _GROWTH
        return replace(
            outputs[0], shuffle_blocks=[p for each in outputs for p in each.shuffle_blocks]
        ).as_shared()

    def _union(self, plan: op.SetOperation, needed: set[str]) -> Fragment:
        """Return a UNION ALL as one fragment that has the splits of all its parts."""
        positions = [at for at, name in enumerate(plan.columns) if name in needed]
        parts = []
        for part in plan.parts:
            items = {plan.columns[at]: part.columns[at] for at in positions}
            parts.append(self.fragment(part, items.values()).select(items))
        if all(each.is_single for each in parts):
            return _combined_by(plan.kind, parts)
        parts = [
            self._exchange.store(each).as_splits() if each.is_single else each for each in parts
        ]
        fragment = _combined_by(plan.kind, [replace(each, splits=None) for each in parts])
        splits = [split for each in parts for split in each.splits or ()]
        return replace(fragment, splits=splits, is_ordered=any(each.is_ordered for each in parts))

    def _set_operation(self, plan: op.SetOperation) -> Fragment:
        """Hash-partition the parts of any other set operation by all their columns.

        Equal values of different types may hash differently, so such parts are gathered instead.
        """
        exchange, columns = self._exchange, plan.columns
        parts = [self.fragment(each).renamed(columns) for each in plan.parts]
        are_alike = len({tuple(exchange.types(each)) for each in parts}) == 1
        if not are_alike or all(each.is_single for each in parts):
            return _combined_by(plan.kind, [exchange.gathered(each) for each in parts])
        return _combined_by(
            plan.kind, [exchange.store(each, columns).as_splits() for each in parts]
        )


def _items(plan: op.Project | op.Window, needed: Collection[str]) -> dict[str, str]:
    """Return the needed items by column. One that unnests is kept, since it changes the rows."""
    items = zip(plan.columns, plan.items, strict=True)
    return {name: item for name, item in items if name in needed or "unnest(" in item}


def _combined_by(kind: str, parts: Sequence[Fragment]) -> Fragment:
    return combine_fragments(
        f" {kind} ".join(f"({each.sql})" for each in parts), parts[0].columns, parts
    )

"""Turns a plan into a flow, and runs on the way each step whose rows have to be divided anew."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from skipstone.cluster.plan import operators as op
from skipstone.cluster.plan.operators import Operator, columns_in
from skipstone.cluster.query.aggregates import aggregate
from skipstone.cluster.query.joins import join
from skipstone.cluster.scheduling.exchange import Exchange, StageOutput
from skipstone.cluster.tasks.fragments import Fragment, combined

_GROWTH = 4

Scans = Callable[[op.SourceScan], Fragment]


class Fragmenter:
    def __init__(self, exchange: Exchange, scans: Scans) -> None:
        self._exchange, self._scans = exchange, scans
        self._named: dict[str, StageOutput] = {}

    def fragment(self, plan: Operator, needed: Collection[str] | None = None) -> Fragment:
        """Of just the `needed` columns, or of all."""
        wanted = set(plan.columns if needed is None else needed).intersection(plan.columns)
        fragment = self._fragment(plan, wanted).only(wanted)
        is_empty = not any(any(unit.parts.values()) for unit in fragment.units or ())
        return replace(fragment, units=None, keys=()) if is_empty else fragment

    def _fragment(self, plan: Operator, needed: set[str]) -> Fragment:
        match plan:
            case op.SourceScan():
                return self._scans(plan)
            case op.ConstantScan():
                return Fragment(plan.sql, plan.columns)
            case op.With():
                return self._with(plan, needed)
            case op.CteScan():
                return self._named[plan.name].fragment().renamed(plan.columns)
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
                return self._exchange.divided_by(source, plan.keys).select(items)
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
                return self._union(plan, needed) if plan.kind == "UNION ALL" else self._set(plan)

    def _with(self, plan: op.With, needed: set[str]) -> Fragment:
        fragment, outer = self.fragment(plan.definition), self._named
        keys = [min(key.intersection(fragment.columns) or key) for key in fragment.keys]
        self._named = outer | {plan.name: self._exchange.store(fragment, keys, in_order=True)}
        body, self._named = self.fragment(plan.body, needed), outer
        return body

    def _distinct(self, plan: op.Distinct, needed: set[str]) -> Fragment:
        def firsts(rows: Fragment) -> Fragment:
            order = f" ORDER BY {plan.order}" if plan.order else ""
            sql = f"SELECT DISTINCT ON ({', '.join(plan.keys)}) * FROM ({rows.sql}){order}"
            return replace(rows, sql=sql)

        source = self.fragment(plan.source, needed | columns_in([*plan.keys, plan.order]))
        if not source.is_divided_by(plan.keys):
            picks = not needed.issubset(plan.keys)
            source = self._exchange.store(firsts(source), plan.keys, in_order=picks).fragment()
        return replace(firsts(source), is_ordered=False)

    def _sort(self, plan: op.Sort, needed: set[str]) -> Fragment:
        source = self.fragment(plan.source, needed | columns_in([plan.order]))
        order = f"ORDER BY {plan.order}" if plan.order else ""
        if plan.limit is None or source.is_single:
            source = self._exchange.gathered(source)
        else:
            rows = min(plan.limit + plan.offset, 2**62)
            tops = source.followed_by(f"{order} LIMIT {rows}")
            source = self._exchange.gathered(tops, False) if order else self._first(tops, rows)
        limit = "" if plan.limit is None else f"LIMIT {plan.limit}"
        return source.followed_by(f"{order} {limit}" + f" OFFSET {plan.offset}" * bool(plan.offset))

    def _first(self, fragment: Fragment, rows: int) -> Fragment:
        """Reads more and more units, until they have given so many rows."""
        units, count, stocks = fragment.units or (), self._exchange.workers, list[StageOutput]()
        while not stocks or (units and sum(each.rows for each in stocks) < rows):
            stocks.append(
                self._exchange.store(replace(fragment, units=units[:count]), in_order=True)
            )
            units, count = units[count:], count * _GROWTH
        return replace(stocks[0], pieces=[p for each in stocks for p in each.pieces]).whole()

    def _union(self, plan: op.SetOperation, needed: set[str]) -> Fragment:
        places = [at for at, name in enumerate(plan.columns) if name in needed]
        parts = []
        for part in plan.parts:
            items = {plan.columns[at]: part.columns[at] for at in places}
            parts.append(self.fragment(part, items.values()).select(items))
        if all(each.is_single for each in parts):
            return _joined_by(plan.kind, parts)
        parts = [self._exchange.store(each).divided() if each.is_single else each for each in parts]
        fragment = _joined_by(plan.kind, [replace(each, units=None) for each in parts])
        units = [unit for each in parts for unit in each.units or ()]
        return replace(fragment, units=units, is_ordered=any(each.is_ordered for each in parts))

    def _set(self, plan: op.SetOperation) -> Fragment:
        exchange, columns = self._exchange, plan.columns
        parts = [self.fragment(each).renamed(columns) for each in plan.parts]
        are_alike = len({tuple(exchange.types(each)) for each in parts}) == 1
        if not are_alike or all(each.is_single for each in parts):
            return _joined_by(plan.kind, [exchange.gathered(each) for each in parts])
        return _joined_by(plan.kind, [exchange.store(each, columns).divided() for each in parts])


def _items(plan: op.Project | op.Window, needed: Collection[str]) -> dict[str, str]:
    items = zip(plan.columns, plan.items, strict=True)
    return {name: item for name, item in items if name in needed or "unnest(" in item}


def _joined_by(kind: str, parts: Sequence[Fragment]) -> Fragment:
    return combined(f" {kind} ".join(f"({each.sql})" for each in parts), parts[0].columns, parts)

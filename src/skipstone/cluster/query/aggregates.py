"""Splits an aggregate in two: the workers reduce their rows, and their results are combined."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from skipstone.cluster.plan.operators import Aggregate, AggregateCall
from skipstone.cluster.scheduling.exchange import Exchange
from skipstone.cluster.tasks.fragments import Fragment
from skipstone.model.values.types import SqlType
from skipstone.sql.quoting import literal, literal_list, with_parts

_COUNTS = ("count", "count_star")
_OF_THEMSELVES = ("sum", "min", "max", "bool_and", "bool_or", "bit_and", "bit_or", "bit_xor")
# Those whose states are small, by their numbers of arguments. Those that pick go by the order,
# but for last(), whose states DuckDB combines as if they were first()'s.
_PICKING = {
    **dict.fromkeys(("first", "any_value", "arbitrary"), 1),
    **dict.fromkeys(("arg_min", "arg_max", "min_by", "max_by", "argmin", "argmax"), 2),
    **dict.fromkeys(
        ("arg_min_null", "arg_max_null", "arg_min_nulls_last", "arg_max_nulls_last"), 2
    ),
}
_BY_STATE = {
    **_PICKING,
    **dict.fromkeys(("avg", "mean", "count_if", "countif", "approx_count_distinct", "product"), 1),
    **dict.fromkeys(("stddev", "stddev_samp", "stddev_pop", "variance", "var_samp", "var_pop"), 1),
    **dict.fromkeys(("corr", "covar_pop", "covar_samp"), 2),
}


def aggregate(exchange: Exchange, plan: Aggregate, source: Fragment) -> Fragment:
    groups, calls = list(plan.groups), plan.calls
    source = source.select({name: name for name in source.columns} | dict(plan.groups))
    keys = groups if plan.sets is None else []
    if source.is_divided_by(keys) or not all(_can_split(each, plan) for each in calls.values()):
        whole = {name: call.text for name, call in calls.items()}
        return _finished(plan, exchange.divided_by(source, keys), whole)
    halves = {name: _halves(exchange, source, name, call) for name, call in calls.items()}
    items = {name: name for name in groups} | {name: each[0] for name, each in halves.items()}
    partial = source.select(items, _group_by(groups))
    picks = any(each.function in _PICKING for each in calls.values())
    stage_output = exchange.store(partial, keys, in_order=picks)
    finals = {name: each[1] for name, each in halves.items()}
    return _finished(plan, stage_output.fragment() if keys else stage_output.whole(), finals)


def _finished(plan: Aggregate, rows: Fragment, calls: Mapping[str, str]) -> Fragment:
    names = re.compile("|".join(map(re.escape, calls)) or "^$")
    items = (names.sub(lambda name: calls[name[0]], item) for item in plan.items)
    grouping = f"GROUP BY {plan.sets}" if plan.sets else _group_by(list(plan.groups))
    fragment = rows.select(dict(zip(plan.columns, items, strict=True)), grouping)
    return replace(fragment, is_ordered=False)


def _group_by(groups: Sequence[str]) -> str:
    return f"GROUP BY {', '.join(groups) or '()'}"


def _can_split(call: AggregateCall, plan: Aggregate) -> bool:
    if call.function in (*_COUNTS, *_OF_THEMSELVES):
        return call.is_plain and len(call.arguments) <= 1
    has_state = _BY_STATE.get(call.function) == len(call.arguments)
    return call.is_plain and has_state and plan.sets is None


def _halves(
    exchange: Exchange, source: Fragment, name: str, call: AggregateCall
) -> tuple[str, str]:
    """What the workers compute as the column `name`, and the aggregate over that."""
    if call.function in _COUNTS:
        return call.text, f"CAST(coalesce(sum({name}), 0) AS BIGINT)"
    if call.function in _OF_THEMSELVES:
        return call.text, f"{call.function}({name})"
    [state] = exchange.types(source, [f"{call.text} EXPORT_STATE"])
    arguments = literal_list(each.text for each in exchange.types(source, call.arguments))
    restored = f"to_aggregate_state({name}, {literal(call.function)}, {arguments})"
    return (
        f"CAST({call.text} EXPORT_STATE AS {_plain(state)})",
        f"finalize(combine_aggr({restored}))",
    )


def _plain(state: SqlType) -> str:
    parts = [each.text for _, each in state.children]
    return with_parts(state, parts) if parts else state.id

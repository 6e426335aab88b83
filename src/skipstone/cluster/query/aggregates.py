"""Distributes an aggregate, if possible in two phases: partial results, then a final one.

Its input and its result are fragments: SQL whose input is divided into splits, which workers read
separately. Under GROUPING SETS or with no GROUP BY, the final phase runs on the coordinator (the
connection's own process).
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from skipstone.cluster.plan.operators import Aggregate, AggregateCall
from skipstone.cluster.scheduling.exchange import Exchange
from skipstone.cluster.tasks.fragments import Fragment
from skipstone.model.values.types import SqlType
from skipstone.sql.quoting import literal, literal_list, with_child_types

_COUNTS = ("count", "count_star")
_SELF_COMBINING = ("sum", "min", "max", "bool_and", "bool_or", "bit_and", "bit_or", "bit_xor")
# The two tables below give each function's number of arguments. The functions of the first table
# pick one row, so their partial results must stay in order. last() is left out: DuckDB combines its
# states as if they were those of first().
_ORDER_DEPENDENT = {
    **dict.fromkeys(("first", "any_value", "arbitrary"), 1),
    **dict.fromkeys(("arg_min", "arg_max", "min_by", "max_by", "argmin", "argmax"), 2),
    **dict.fromkeys(
        ("arg_min_null", "arg_max_null", "arg_min_nulls_last", "arg_max_nulls_last"), 2
    ),
}
# Functions whose internal state is small, and can be exported as the partial result.
_BY_STATE = {
    **_ORDER_DEPENDENT,
    **dict.fromkeys(("avg", "mean", "count_if", "countif", "approx_count_distinct", "product"), 1),
    **dict.fromkeys(("stddev", "stddev_samp", "stddev_pop", "variance", "var_samp", "var_pop"), 1),
    **dict.fromkeys(("corr", "covar_pop", "covar_samp"), 2),
}


def aggregate(exchange: Exchange, plan: Aggregate, source: Fragment) -> Fragment:
    """Return a fragment that computes the aggregate over `source`.

    If each group is already within one split, no shuffle is needed. Otherwise partial results are
    shuffled by group. If a call has no partial form, such as `median`, the input rows are shuffled
    instead.
    """
    groups, calls = list(plan.groups), plan.calls
    source = source.select({name: name for name in source.columns} | dict(plan.groups))
    keys = groups if plan.sets is None else []
    if source.is_partitioned_by(keys) or not all(_can_split(each, plan) for each in calls.values()):
        whole = {name: call.text for name, call in calls.items()}
        return _final_aggregate(plan, exchange.repartitioned(source, keys), whole)
    phases = {
        name: _partial_and_final(exchange, source, name, call) for name, call in calls.items()
    }
    items = {name: name for name in groups} | {name: each[0] for name, each in phases.items()}
    partial = source.select(items, _group_by(groups))
    needs_order = any(each.function in _ORDER_DEPENDENT for each in calls.values())
    stage_output = exchange.store(partial, keys, in_order=needs_order)
    finals = {name: each[1] for name, each in phases.items()}
    return _final_aggregate(
        plan, stage_output.fragment() if keys else stage_output.as_shared(), finals
    )


def _final_aggregate(plan: Aggregate, rows: Fragment, calls: Mapping[str, str]) -> Fragment:
    """Return the plan's select list over `rows`, with the SQL in `calls` for each call's name."""
    names = re.compile("|".join(map(re.escape, calls)) or "^$")  # with no calls, match no item
    items = (names.sub(lambda name: calls[name[0]], item) for item in plan.items)
    grouping = f"GROUP BY {plan.sets}" if plan.sets else _group_by(list(plan.groups))
    fragment = rows.select(dict(zip(plan.columns, items, strict=True)), grouping)
    return replace(fragment, is_ordered=False)


def _group_by(groups: Sequence[str]) -> str:
    return f"GROUP BY {', '.join(groups) or '()'}"


def _can_split(call: AggregateCall, plan: Aggregate) -> bool:
    """Whether the call can be computed in two phases."""
    if call.function in (*_COUNTS, *_SELF_COMBINING):
        return call.is_plain and len(call.arguments) <= 1
    has_state = _BY_STATE.get(call.function) == len(call.arguments)
    return call.is_plain and has_state and plan.sets is None


def _partial_and_final(
    exchange: Exchange, source: Fragment, name: str, call: AggregateCall
) -> tuple[str, str]:
    """Return the SQL of a call's partial result, and of the final one over that column, `name`.

    For `count(x)`, these are `count(x)` and, in essence, `sum(name)`.
    """
    if call.function in _COUNTS:
        return call.text, f"CAST(coalesce(sum({name}), 0) AS BIGINT)"
    if call.function in _SELF_COMBINING:
        return call.text, f"{call.function}({name})"
    [state] = exchange.types(source, [f"{call.text} EXPORT_STATE"])
    arguments = literal_list(each.text for each in exchange.types(source, call.arguments))
    restored = f"to_aggregate_state({name}, {literal(call.function)}, {arguments})"
    return (
        f"CAST({call.text} EXPORT_STATE AS {_state_storage_type(state)})",
        f"finalize(combine_aggr({restored}))",
    )


def _state_storage_type(state: SqlType) -> str:
    """Return the ordinary type that has the structure of an aggregate's state."""
    parts = [each.text for _, each in state.children]
    return with_child_types(state, parts) if parts else state.id

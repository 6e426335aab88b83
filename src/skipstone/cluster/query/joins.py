"""Brings the rows that a join can match together: by sending one side to all, or both by hash."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from skipstone.cluster.plan.operators import Equality, Join
from skipstone.cluster.plan.plan_parser import TYPED_JOINS
from skipstone.cluster.scheduling.exchange import Exchange, StageOutput
from skipstone.cluster.tasks.fragments import Fragment, PartitionKeys, combined

BROADCAST_BYTES = 256 << 20
_BUILD_COST = 3  # of a row in a hash table, against one that is sent

# A side may go to every worker if its rows matter only where they match.
_RIGHT_TO_ALL = (
    "INNER",
    "CROSS",
    "LEFT",
    "SEMI",
    "ANTI",
    "MARK",
    "SINGLE",
    "ASOF INNER",
    "ASOF LEFT",
)
_LEFT_TO_ALL = ("INNER", "CROSS", "RIGHT", "RIGHT_SEMI", "RIGHT_ANTI")
_MIRRORED = {"RIGHT": "LEFT", "RIGHT_SEMI": "SEMI", "RIGHT_ANTI": "ANTI"}
_MIRRORED |= {b: a for a, b in _MIRRORED.items()} | {a: a for a in ("INNER", "CROSS", "FULL")}


def join(
    exchange: Exchange, plan: Join, left: Fragment, right: Fragment, needed: Collection[str]
) -> Fragment:
    return _Joining(exchange, plan, needed).of(left, right)


class _Joining:
    def __init__(self, exchange: Exchange, plan: Join, needed: Collection[str]) -> None:
        self._exchange, self._plan, self._needed = exchange, plan, needed

    def of(self, left: Fragment, right: Fragment) -> Fragment:
        exchange, kind = self._exchange, self._plan.kind
        if left.is_single and right.is_single:
            return self._joined(left, right)
        keys = self._hashable(left, right)
        of_left = _matching(left.keys, keys, side=0)
        if of_left and _matching(right.keys, of_left, side=1) == of_left:
            return self._joined(left, right, of_left)
        by = of_left or keys
        probe: StageOutput | None = None
        if left.is_single:
            probe = exchange.store(left, [each.left for each in by])
            if self._fits(probe, right) and kind in _LEFT_TO_ALL:
                return self._joined(probe.whole(), right, is_mirrored=True)
            if self._fits(probe, right) and keys and kind in _RIGHT_TO_ALL:
                right = _reduced(right, probe, keys)
            left, of_left = probe.divided(), by
        build = exchange.store(right, [each.right for each in by])
        if probe and probe.is_small and build.is_small:
            return self._joined(probe.whole(), build.whole())
        if kind in _RIGHT_TO_ALL and (not keys or self._fits(build, left)):
            return self._joined(left, build.whole())
        if not keys:
            whole = probe.whole() if probe else exchange.gathered(left, in_order=False)
            return self._joined(whole, build.divided() if kind in _LEFT_TO_ALL else build.whole())
        if not of_left:
            if kind in _LEFT_TO_ALL and self._fits(build, left):
                left = _reduced(left, build, keys)
            probe = exchange.store(left, [each.left for each in by])
            left = probe.divided()
        is_mirrored = probe is not None and probe.rows < build.rows and kind in _MIRRORED
        return self._joined(left, build.divided(), by, is_mirrored)

    def _hashable(self, left: Fragment, right: Fragment) -> list[Equality]:
        keys, types = self._plan.keys, self._exchange.types
        # The mark of IN also tells of NULLs, and of an empty side, anywhere.
        if not keys or (self._plan.kind == "MARK" and any(key.operator == "=" for key in keys)):
            return []
        lefts, privileges = (
            types(left, [k.left for k in keys]),
            types(right, [k.right for k in keys]),
        )
        return [
            key for key, one, other in zip(keys, lefts, privileges, strict=True) if one == other
        ]

    def _fits(self, stage_output: StageOutput, other: Fragment) -> bool:
        """Whether sending it to all costs less than sending the other side by hash."""
        is_less = (
            stage_output.is_small
            or stage_output.rows * self._exchange.workers * _BUILD_COST <= other.rows
        )
        return is_less and stage_output.bytes <= BROADCAST_BYTES

    def _joined(
        self,
        left: Fragment,
        right: Fragment,
        by: Sequence[Equality] = (),
        is_mirrored: bool = False,
    ) -> Fragment:
        """Both sides may be divided `by` some keys. `is_mirrored`, the left is the hash table."""
        plan = self._plan
        kind = _MIRRORED[plan.kind] if is_mirrored else plan.kind
        first, second = (right, left) if is_mirrored else (left, right)
        words = f"JOIN BY (TYPE {kind})" if kind in TYPED_JOINS else f"{kind} JOIN"
        columns = [name for name in plan.columns if name in self._needed]
        sql = f"SELECT {', '.join(columns) or 'true'} FROM ({first.sql}) {words} ({second.sql})" + (
            f" ON {plan.condition}" if plan.condition else ""
        )
        keys: PartitionKeys = (
            left.keys if plan.kind in _RIGHT_TO_ALL and not left.is_single else right.keys
        )
        if plan.kind == "FULL":
            keys = ()
        elif plan.kind == "INNER":
            keys = tuple(
                key.union(*(e[:2] for e in by if not key.isdisjoint(e[:2]))) for key in keys
            )
        fragment = replace(combined(sql, columns, [left, right]), keys=keys)
        return fragment if columns else fragment.select({})


def _matching(keys: PartitionKeys, equalities: Sequence[Equality], side: int) -> list[Equality]:
    """An equality for each key by which that side is divided, or else none."""
    found = [next((each for each in equalities if each[side] in key), None) for key in keys]
    return [each for each in found if each] if all(found) else []


def _reduced(many: Fragment, few: StageOutput, keys: Sequence[Equality]) -> Fragment:
    """Those that may have a match, so that the others need not be sent anywhere."""
    whole = few.whole()
    condition = " AND ".join(f"({each.left} {each.operator} {each.right})" for each in keys)
    sql = f"FROM ({many.sql}) SEMI JOIN ({whole.sql}) ON {condition}"
    return combined(sql, many.columns, [many, whole])

"""Distributes a join: by broadcasting one side to every worker, or by hash-partitioning both.

The sides and the result are fragments: SQL whose input is divided into splits, which workers read
separately. A fragment with no splits ("single") runs on the coordinator, which is the connection's
own process.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from skipstone.cluster.plan.operators import Equality, Join
from skipstone.cluster.plan.plan_parser import TYPED_JOINS
from skipstone.cluster.scheduling.exchange import Exchange, StageOutput
from skipstone.cluster.tasks.fragments import Fragment, PartitionKeys, combine_fragments

BROADCAST_BYTES = 256 << 20  # a larger side is broadcast only if the join has no key to hash by
_BUILD_COST = 3  # adding a row to a hash table costs this many times as much as shuffling it

# A side can be broadcast only if the join outputs none of its rows for having no match, or just
# for having one: a task sees only a share of the other side, and cannot tell.
_CAN_BROADCAST_RIGHT = (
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
_CAN_BROADCAST_LEFT = ("INNER", "CROSS", "RIGHT", "RIGHT_SEMI", "RIGHT_ANTI")
_SWAPPED = {"RIGHT": "LEFT", "RIGHT_SEMI": "SEMI", "RIGHT_ANTI": "ANTI"}
_SWAPPED |= {b: a for a, b in _SWAPPED.items()} | {a: a for a in ("INNER", "CROSS", "FULL")}


def join(
    exchange: Exchange, plan: Join, left: Fragment, right: Fragment, needed: Collection[str]
) -> Fragment:
    """Return a fragment for the `needed` columns of the join, running any stages that it needs."""
    return _JoinStrategy(exchange, plan, needed).distribute(left, right)


class _JoinStrategy:
    """Chooses how one join is distributed, from the true sizes of the sides that it has run.

    The left side is the probe side, and the right the build side, unless they are swapped.
    """

    def __init__(self, exchange: Exchange, plan: Join, needed: Collection[str]) -> None:
        self._exchange, self._plan, self._needed = exchange, plan, needed

    def distribute(self, left: Fragment, right: Fragment) -> Fragment:
        """Return the join's fragment, by the first of these ways that applies.

        - Both sides are on the coordinator, or partitioned by the join's keys: join them in place.
        - The right side, or a left side that is on the coordinator, is small enough, and the kind
          of join allows it: broadcast that side.
        - There is no key to hash: broadcast the right side, whatever its size, if the kind allows.
          If not, gather the left side, and keep the right in splits if the kind allows that.
        - Otherwise, hash-partition both sides. A small side that cannot be broadcast first filters
          the other, so that fewer rows are shuffled.
        """
        exchange, kind = self._exchange, self._plan.kind
        if left.is_single and right.is_single:
            return self._joined(left, right)
        keys = self._hash_keys(left, right)
        left_keys = _aligned_keys(left.keys, keys, side=0)
        if left_keys and _aligned_keys(right.keys, left_keys, side=1) == left_keys:
            return self._joined(left, right, left_keys)
        partition_by = left_keys or keys
        probe: StageOutput | None = None
        if left.is_single:
            probe = exchange.store(left, [each.left for each in partition_by])
            if self._should_broadcast(probe, right) and kind in _CAN_BROADCAST_LEFT:
                return self._joined(probe.as_shared(), right, swap_sides=True)
            if self._should_broadcast(probe, right) and keys and kind in _CAN_BROADCAST_RIGHT:
                right = _semi_join_reduced(right, probe, keys)
            left, left_keys = probe.as_splits(), partition_by
        build = exchange.store(right, [each.right for each in partition_by])
        if probe and probe.is_small and build.is_small:
            return self._joined(probe.as_shared(), build.as_shared())
        if kind in _CAN_BROADCAST_RIGHT and (not keys or self._should_broadcast(build, left)):
            return self._joined(left, build.as_shared())
        if not keys:
            whole = probe.as_shared() if probe else exchange.gathered(left, in_order=False)
            return self._joined(
                whole, build.as_splits() if kind in _CAN_BROADCAST_LEFT else build.as_shared()
            )
        if not left_keys:
            if kind in _CAN_BROADCAST_LEFT and self._should_broadcast(build, left):
                left = _semi_join_reduced(left, build, keys)
            probe = exchange.store(left, [each.left for each in partition_by])
            left = probe.as_splits()
        swap_sides = probe is not None and probe.rows < build.rows and kind in _SWAPPED
        return self._joined(left, build.as_splits(), partition_by, swap_sides)

    def _hash_keys(self, left: Fragment, right: Fragment) -> list[Equality]:
        """Return the keys to hash by: those that have the same type on both sides."""
        keys, types = self._plan.keys, self._exchange.types
        # The result of IN depends on whether the whole other side is empty, or has a NULL.
        if not keys or (self._plan.kind == "MARK" and any(key.operator == "=" for key in keys)):
            return []
        lefts, rights = types(left, [k.left for k in keys]), types(right, [k.right for k in keys])
        return [key for key, one, other in zip(keys, lefts, rights, strict=True) if one == other]

    def _should_broadcast(self, stage_output: StageOutput, other: Fragment) -> bool:
        """Whether the output is small enough to broadcast, at less cost than shuffling `other`."""
        is_less = (
            stage_output.is_small
            or stage_output.rows * self._exchange.workers * _BUILD_COST <= other.rows
        )
        return is_less and stage_output.bytes <= BROADCAST_BYTES

    def _joined(
        self,
        left: Fragment,
        right: Fragment,
        partition_by: Sequence[Equality] = (),
        swap_sides: bool = False,
    ) -> Fragment:
        """Return the fragment that joins two sides whose matching rows are already together.

        Args:
            partition_by: The keys by which both sides are partitioned, if they are.
            swap_sides: Whether the hash table is built of the left side.
        """
        plan = self._plan
        kind = _SWAPPED[plan.kind] if swap_sides else plan.kind
        first, second = (right, left) if swap_sides else (left, right)
        words = f"JOIN BY (TYPE {kind})" if kind in TYPED_JOINS else f"{kind} JOIN"
        columns = [name for name in plan.columns if name in self._needed]
        sql = f"SELECT {', '.join(columns) or 'true'} FROM ({first.sql}) {words} ({second.sql})" + (
            f" ON {plan.condition}" if plan.condition else ""
        )
        keys: PartitionKeys = (
            left.keys if plan.kind in _CAN_BROADCAST_RIGHT and not left.is_single else right.keys
        )
        if plan.kind == "FULL":
            keys = ()
        elif plan.kind == "INNER":
            keys = tuple(
                key.union(*(e[:2] for e in partition_by if not key.isdisjoint(e[:2])))
                for key in keys
            )
        fragment = replace(combine_fragments(sql, columns, [left, right]), keys=keys)
        return fragment if columns else fragment.select({})


def _aligned_keys(keys: PartitionKeys, equalities: Sequence[Equality], side: int) -> list[Equality]:
    """Return an equality for each key that a side is partitioned by, or none if a key has none.

    `side` is 0 for the left and 1 for the right.
    """
    found = [next((each for each in equalities if each[side] in key), None) for key in keys]
    return [each for each in found if each] if all(found) else []


def _semi_join_reduced(many: Fragment, few: StageOutput, keys: Sequence[Equality]) -> Fragment:
    """Return the rows of `many` that match the keys of `few`, so that no others are shuffled."""
    whole = few.as_shared()
    condition = " AND ".join(f"({each.left} {each.operator} {each.right})" for each in keys)
    sql = f"FROM ({many.sql}) SEMI JOIN ({whole.sql}) ON {condition}"
    return combine_fragments(sql, many.columns, [many, whole])

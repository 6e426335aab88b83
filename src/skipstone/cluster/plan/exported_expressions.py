"""What the expressions of an exported plan say of its aggregates, windows and joins."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from skipstone.cluster.plan.operators import Aggregate, Call, Equality, Operator, columns_in
from skipstone.plan.expr.duckdb_ast import UnclearError
from skipstone.sql.lexer.token_tree import Phrase

_AFTER_PARTITION = ("ORDER", "ROWS", "RANGE", "GROUPS")
_EQUAL = ("=", "IS NOT DISTINCT FROM")


def aggregate(
    columns: Sequence[str],
    source: Operator,
    items: Sequence[Phrase],
    grouping: Phrase | None,
    is_aggregate: Callable[[str], bool],
    new_names: Iterator[str],
) -> Aggregate | None:
    """None if this SELECT is no aggregate."""
    groups: dict[str, str] = {}
    lengths: list[int] = []
    calls: dict[str, Call] = {}

    def group(expression: Phrase) -> tuple[Phrase, str]:
        if expression.text not in groups:
            groups[expression.text] = next(new_names)
            lengths[:] = sorted({*lengths, len(expression)}, reverse=True)
        return expression, groups[expression.text]

    def changes(phrase: Phrase) -> Iterator[tuple[Phrase, str]]:
        at = 0
        while at < len(phrase):
            part, arguments, end = phrase.parts[at], phrase.inside(at + 1), at + 1
            if grouped := next((n for n in lengths if phrase[at : at + n].text in groups), 0):
                yield group(phrase[at : (end := at + grouped)])
            elif arguments is not None and part.token.keyword == "GROUPING":
                yield from map(group, arguments.split())
                end += 1
            elif arguments is not None and not part.inner and is_aggregate(part.token.value):
                end += 3 if phrase.has("FILTER (", at + 2) else 1
                calls[name := next(new_names)] = _call(phrase[at:end], arguments)
                yield phrase[at:end], name
            elif part.inner:
                yield from changes(part.inner)
            at = end

    sets = None
    if grouping and grouping.has("GROUPING SETS (") and (listed := grouping.inside(2)):
        members = (each.inside(0) if len(each) == 1 else None for each in listed.split())
        sets = grouping.replacing([group(g) for each in members if each for g in each.split()])
    elif grouping and grouping.text != "()":
        list(map(group, grouping.split()))
    texts = [each.replacing(list(changes(each))) for each in items]
    if grouping is None and not calls:
        return None
    if not columns_in(texts).isdisjoint(source.columns):
        raise UnclearError("an expression over groups")
    by_name = {name: text for text, name in groups.items()}
    return Aggregate(columns, source, texts, by_name, calls, sets)


def _call(call: Phrase, arguments: Phrase) -> Call:
    is_plain = not arguments.has("DISTINCT") and arguments.find("ORDER BY") is None
    texts = [each.text for each in arguments.split()]
    return Call(call.text, call.parts[0].token.value, texts, call[2:].text, is_plain)


def window_keys(items: Sequence[Phrase]) -> list[str] | None:
    """What all the windows are partitioned by. None if there is none."""
    partitions = []
    for phrase, at in (place for item in items for place in item.walk()):
        if phrase.has("OVER (", at) and (window := phrase.inside(at + 1)) is not None:
            ends = (at for at in range(len(window)) if window.keyword(at) in _AFTER_PARTITION)
            keys = window[2 : next(ends, len(window))].split() if window.has("PARTITION") else []
            partitions.append([each.text for each in keys])
    if not partitions:
        return None
    return [key for key in partitions[0] if all(key in each for each in partitions)]


def equalities(condition: Phrase, left: Sequence[str], right: Sequence[str]) -> list[Equality]:
    """Those that must hold between the two sides of a join."""
    condition = condition.bare
    if any(condition.find(each) is not None for each in ("OR", "BETWEEN", "CASE")):
        return []
    if len(terms := condition.split("AND")) > 1:
        return [each for term in terms for each in equalities(term, left, right)]
    for operator in _EQUAL:
        if (at := condition.find(operator)) and condition.keyword(at - 1) not in ("<", ">", "!"):
            one, other = condition[:at].text, condition[at + len(operator.split()) :].text
            for first, second in ((one, other), (other, one)):
                if _is_of(first, left) and _is_of(second, right) and not condition.has("NOT"):
                    return [Equality(first, second, operator)]
    return []


def _is_of(expression: str, columns: Sequence[str]) -> bool:
    used = columns_in([expression])
    return bool(used) and used.issubset(columns)

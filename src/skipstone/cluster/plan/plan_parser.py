"""Parses the SQL that DuckDB exports for an optimized plan into a tree of operators.

That SQL is generated, so it has few forms. Any other form raises UnplannableError, and is never
guessed at. Start with `parse_plan`. The functions at the top take apart one operator's expressions.

`placeholder` writes the SQL that stands for a table while DuckDB optimizes the query.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import count, pairwise

from skipstone.cluster.plan import operators as op
from skipstone.cluster.plan.operators import (
    MARK,
    Aggregate,
    AggregateCall,
    Equality,
    Operator,
    columns_in,
)
from skipstone.plan.expr.duckdb_ast import UnplannableError
from skipstone.sql.lexer.token_tree import TokenTree

_AFTER_PARTITION = ("ORDER", "ROWS", "RANGE", "GROUPS")
_EQUAL = ("=", "IS NOT DISTINCT FROM")


def parse_aggregate(
    columns: Sequence[str],
    source: Operator,
    items: Sequence[TokenTree],
    grouping: TokenTree | None,
    is_aggregate: Callable[[str], bool],
    new_names: Iterator[str],
) -> Aggregate | None:
    """Return the Aggregate for a select list and its GROUP BY, or None if it does not aggregate.

    Each grouping expression and each aggregate call gets a name from `new_names`. In `SELECT a + 1,
    sum(b) * 2 GROUP BY a + 1`, the items so become `name1` and `name2 * 2`.

    Args:
        is_aggregate: Says whether the function of this name is an aggregate.
    """
    groups: dict[str, str] = {}
    lengths: list[int] = []
    calls: dict[str, AggregateCall] = {}

    def group(expression: TokenTree) -> tuple[TokenTree, str]:
        if expression.text not in groups:
            groups[expression.text] = next(new_names)
            lengths[:] = sorted({*lengths, len(expression)}, reverse=True)
        return expression, groups[expression.text]

    def replacements(phrase: TokenTree) -> Iterator[tuple[TokenTree, str]]:
        at = 0
        while at < len(phrase):
            part, arguments, end = phrase.nodes[at], phrase.inside(at + 1), at + 1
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
                yield from replacements(part.inner)
            at = end

    sets = None
    if grouping and grouping.has("GROUPING SETS (") and (listed := grouping.inside(2)):
        members = (each.inside(0) if len(each) == 1 else None for each in listed.split())
        sets = grouping.replacing([group(g) for each in members if each for g in each.split()])
    elif grouping and grouping.text != "()":
        list(map(group, grouping.split()))
    texts = [each.replacing(list(replacements(each))) for each in items]
    if grouping is None and not calls:
        return None
    if not columns_in(texts).isdisjoint(source.columns):
        raise UnplannableError("an expression over groups")
    by_name = {name: text for text, name in groups.items()}
    return Aggregate(columns, source, texts, by_name, calls, sets)


def _call(call: TokenTree, arguments: TokenTree) -> AggregateCall:
    is_plain = not arguments.has("DISTINCT") and arguments.find("ORDER BY") is None
    texts = [each.text for each in arguments.split()]
    return AggregateCall(call.text, call.nodes[0].token.value, texts, call[2:].text, is_plain)


def window_keys(items: Sequence[TokenTree]) -> list[str] | None:
    """Return the PARTITION BY terms that all the items' windows share, or None with no window."""
    partitions = []
    for phrase, at in (position for item in items for position in item.walk()):
        if phrase.has("OVER (", at) and (window := phrase.inside(at + 1)) is not None:
            ends = (at for at in range(len(window)) if window.keyword(at) in _AFTER_PARTITION)
            keys = window[2 : next(ends, len(window))].split() if window.has("PARTITION") else []
            partitions.append([each.text for each in keys])
    if not partitions:
        return None
    return [key for key in partitions[0] if all(key in each for each in partitions)]


def equi_join_keys(
    condition: TokenTree, left: Sequence[str], right: Sequence[str]
) -> list[Equality]:
    """Return the conjuncts of a join condition that equate an expression of each side.

    `left` and `right` are the sides' columns. It is safe to miss a key, so a condition that has OR,
    BETWEEN or CASE outside parentheses simply gives none.
    """
    condition = condition.bare
    if any(condition.find(each) is not None for each in ("OR", "BETWEEN", "CASE")):
        return []
    if len(terms := condition.split("AND")) > 1:
        return [each for expr in terms for each in equi_join_keys(expr, left, right)]
    for operator in _EQUAL:
        if (at := condition.find(operator)) and condition.keyword(at - 1) not in ("<", ">", "!"):
            one, other = condition[:at].text, condition[at + len(operator.split()) :].text
            for first, second in ((one, other), (other, one)):
                if (
                    _uses_only(first, left)
                    and _uses_only(second, right)
                    and not condition.has("NOT")
                ):
                    return [Equality(first, second, operator)]
    return []


def _uses_only(expression: str, columns: Sequence[str]) -> bool:
    """Whether the expression uses some of these columns, and no other."""
    used = columns_in([expression])
    return bool(used) and used.issubset(columns)


_QUOTED = r"""'[^']*'|"[^"]*\""""
_TO_NORMALIZE = re.compile(
    rf'"system"\.main\.|({_QUOTED})|\b((?:r[0-9]+|exported_query)\.\w+)|(\s+)'
)
_NUMBER = re.compile(r"CAST\(([0-9]+) AS BIGINT\)|([0-9]+)")
_CLAUSES = ("FROM", "WHERE", "GROUP BY", "ORDER BY", "LIMIT", "OFFSET")
_UNKNOWN_CLAUSES = ("HAVING", "QUALIFY", "WINDOW", "USING", "TABLESAMPLE")
_SET_OPERATIONS = ("UNION", "EXCEPT", "INTERSECT")
_GENERATORS = ("range", "generate_series", "unnest", "repeat")
_JOINS = {
    **{
        f"{kind} JOIN": kind for kind in ("INNER", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI", "CROSS")
    },
    **{f"ASOF {kind} JOIN": f"ASOF {kind}" for kind in ("INNER", "LEFT")},
}
TYPED_JOINS = ("MARK", "SINGLE", "RIGHT_SEMI", "RIGHT_ANTI")
"""The kinds of join that have no keyword, and are written as `JOIN BY (TYPE kind)`."""


def placeholder(tag: str, columns: Sequence[tuple[str, str]], rows: int) -> str:
    """Return a query that DuckDB plans as a source of `rows` rows, and that parses as a SourceScan.

    Args:
        columns: The quoted name and the type of each column.
    """
    nulls = "".join(f"CAST(NULL AS {type_}), " for _, type_ in columns)
    names = ", ".join(name for name, _ in columns)
    call = f"repeat_row({nulls}'{tag}', num_rows := {max(rows, 2)})"
    return f"SELECT {names} FROM {call} AS placeholder({names})"


def parse_plan(sql: str, is_aggregate: Callable[[str], bool]) -> Operator:
    """Return the root operator of an exported plan."""
    return _PlanParser(is_aggregate).query(
        TokenTree.from_text(_TO_NORMALIZE.sub(_normalized, sql)), None
    )


def _normalized(match: re.Match[str]) -> str:
    """Turn `r2.c` into the single identifier `"r2.c"`, drop `"system".main.`, and unify spaces."""
    quoted, column, space = match.groups()
    return quoted or (f'"{column}"' if column else " " if space else "")


class _PlanParser:
    """A recursive-descent parser for one exported plan."""

    def __init__(self, is_aggregate: Callable[[str], bool]) -> None:
        self._is_aggregate = is_aggregate
        self._names = (f'"r0.made{number}"' for number in count())

    def query(self, query: TokenTree, names: Sequence[str] | None) -> Operator:
        """Parse a query. `names` are for its first columns, and any others get new names."""
        query = query.bare
        if query.has("WITH") and query.has("( AS MATERIALIZED (", 2) and query.keyword(6) != ",":
            definition, body = self.query(query[5:6], None), self.query(query[6:], names)
            return op.With(body.columns, query[1:2].text, definition, body)
        if query.has("SELECT"):
            return self._select(query[1:], names)
        if query.has("VALUES") and (first := query.inside(1)):
            return _constant_scan(f"({query.text})", self._column_names(names, len(first.split())))
        if query.has("(") and query.keyword(1) in _SET_OPERATIONS:
            return self._set_operation(query, names)
        raise UnplannableError("an unknown form of query")

    def _set_operation(self, query: TokenTree, names: Sequence[str] | None) -> Operator:
        positions = [at for at in range(len(query)) if query.has("(", at)]
        kinds = {query[a + 1 : b].text for a, b in pairwise(positions)}
        if len(kinds) > 1 or positions[-1] != len(query) - 1 or "NAME" in min(kinds):
            raise UnplannableError("an unknown form of set operation")
        parts = [self.query(query[at : at + 1], None) for at in positions]
        return op.SetOperation(self._column_names(names, len(parts[0].columns)), kinds.pop(), parts)

    def _select(self, select: TokenTree, names: Sequence[str] | None) -> Operator:
        """Parse what follows SELECT into an operator for each of its clauses."""
        keys = select.inside(2) if select.has("DISTINCT ON") else None
        clauses = _clauses(select[3:] if keys else select)
        items = [each[:-2] if each.has("AS", -2) else each for each in clauses[""].split()]
        columns = self._column_names(names, len(items))
        source = self._relation(clauses["FROM"]) if "FROM" in clauses else None
        source = source or _constant_scan("(VALUES (1))", self._column_names(None, 1))
        if "WHERE" in clauses:
            source = op.Filter(source.columns, source, clauses["WHERE"].text)
        order = clauses["ORDER BY"].text if "ORDER BY" in clauses else ""
        limit, offset = _number(clauses.get("LIMIT")), _number(clauses.get("OFFSET")) or 0

        def sorted_(rows: Operator) -> Operator:
            is_needed = order or limit is not None or offset
            return op.Sort(rows.columns, rows, order, limit, offset) if is_needed else rows

        terms = clauses["ORDER BY"].split() if order else []
        values = [
            expr[: expr.find("COLLATE") or expr.find("ASC") or expr.find("DESC")] for expr in terms
        ]
        hidden = self._column_names(None, len(terms))  # extra columns, for the ORDER BY values
        if operator := self._computing_operator(
            [*columns, *hidden], source, [*items, *values], clauses
        ):
            if keys:
                raise UnplannableError("several operators in one SELECT")
            ends = (expr[len(value) :].text for expr, value in zip(terms, values, strict=True))
            order = ", ".join(map(" ".join, zip(hidden, ends, strict=True)))
            return op.Project(columns, sorted_(operator), columns) if order else sorted_(operator)
        if keys:
            source = op.Distinct(source.columns, source, [k.text for k in keys.split()], order)
        return op.Project(columns, sorted_(source), [each.text for each in items])

    def _computing_operator(
        self,
        columns: list[str],
        source: Operator,
        items: list[TokenTree],
        clauses: dict[str, TokenTree],
    ) -> Operator | None:
        """Return the operator for a select list with windows, aggregates or unnesting, or None."""
        texts, grouping = [each.text for each in items], clauses.get("GROUP BY")
        if (keys := window_keys(items)) is not None:
            if grouping:
                raise UnplannableError("several operators in one SELECT")
            return op.Window(columns, source, texts, keys)
        operator = parse_aggregate(
            columns, source, items, grouping, self._is_aggregate, self._names
        )
        unnests = any("unnest(" in each for each in texts)
        return operator or (op.Project(columns, source, texts) if unnests else None)

    def _relation(self, relation: TokenTree) -> Operator:
        """Parse a FROM clause: a join, or a subquery, CTE or table function with column aliases."""
        relation = relation.bare
        if (at := relation.find("JOIN")) is not None:
            return self._join(relation, at)
        if not (relation.has("AS", -3) and (aliases := relation.inside(-1))):
            raise UnplannableError("a relation with no names")
        alias, source = relation[-2:-1].text, relation[:-3]
        columns = [f'"{alias}.{each.text}"' for each in aliases.split()]
        if len(source) == 1 and source.has("("):
            return self.query(source, columns)
        if len(source) == 1:
            return op.CteScan(columns, source.text)
        function, arguments = source.nodes[0].token.value, source.inside(1)
        if len(source) == 2 and function == "repeat_row" and arguments:
            tag = arguments.split()[-2].inside(1)  # a placeholder, whose last column is its tag
            return op.SourceScan(columns[:-1], tag.nodes[0].token.value if tag else "")
        if function in _GENERATORS:
            return _constant_scan(source.text, columns)
        raise UnplannableError(f"the table function {function}")

    def _join(self, join: TokenTree, at: int) -> Operator:
        """Parse a join of two relations, whose keyword JOIN is at position `at`."""
        if join.has("BY (", at + 1):
            kind, first, after = join[at + 2 : at + 3].bare[1:].text, at, at + 3
        else:
            first, after = at - (2 if join.has("ASOF", at - 2) else 1), at + 1
            kind = _JOINS.get(join[first:after].text, "")
        on = join.find("ON") or len(join)
        if kind not in (*_JOINS.values(), *TYPED_JOINS) or len(join.split("JOIN")) > 2:
            raise UnplannableError("an unknown form of join")
        left, right = self._relation(join[:first]), self._relation(join[after:on])
        condition = _without_subqueries(join[on + 1 :])
        if isinstance(right, op.ConstantScan) and op.columns_in([right.sql]) & set(left.columns):
            ending = f" ON {condition.text}" if condition else ""
            lateral = f"{join[first:after].text} LATERAL ({right.sql}){ending}"
            return op.Lateral([*left.columns, *right.columns], left, lateral)
        columns = [] if kind.startswith("RIGHT_") else [*left.columns]
        columns += [MARK] if kind == "MARK" else [] if kind in ("SEMI", "ANTI") else right.columns
        if MARK in (*left.columns, *right.columns):
            raise UnplannableError("a join of a mark")
        keys = equi_join_keys(condition, left.columns, right.columns)
        return op.Join(columns, kind, left, right, condition.text, keys)

    def _column_names(self, names: Sequence[str] | None, width: int) -> list[str]:
        """Return `width` names: the given ones first, and then new ones."""
        return [
            names[at] if names and at < len(names) else next(self._names) for at in range(width)
        ]


def _constant_scan(source: str, columns: Sequence[str]) -> op.ConstantScan:
    return op.ConstantScan(columns, f"FROM {source} AS generated({', '.join(columns)})")


def _clauses(select: TokenTree) -> dict[str, TokenTree]:
    """Return the clauses of a SELECT by their keywords. The select list is under ""."""
    if select.has("DISTINCT") or any(select.find(each) is not None for each in _UNKNOWN_CLAUSES):
        raise UnplannableError("an unknown clause")
    starts = [("", 0), *_clause_starts(select)]
    ends = [at for _, at in starts[1:]] + [len(select)]
    found = {
        name: select[at + len(name.split()) : end]
        for (name, at), end in zip(starts, ends, strict=True)
    }
    return {
        name: each if name == "FROM" else _without_subqueries(each) for name, each in found.items()
    }


def _clause_starts(select: TokenTree) -> Iterator[tuple[str, int]]:
    for at in range(len(select)):
        keyword = select.keyword(at)
        name = f"{keyword} BY" if select.has("BY", at + 1) else keyword
        if name in _CLAUSES and not select.has("DISTINCT FROM", at - 1):
            yield name, at


def _without_subqueries(expressions: TokenTree) -> TokenTree:
    if any(phrase.keyword(at) == "SELECT" for phrase, at in expressions.walk()):
        raise UnplannableError("a subquery in an expression")
    return expressions


def _number(clause: TokenTree | None) -> int | None:
    """Return the constant of a LIMIT or OFFSET clause, or None if there is no such clause."""
    if clause is None:
        return None
    if not (match := _NUMBER.fullmatch(clause.text)):
        raise UnplannableError("a LIMIT that is no number")
    return int(match[1] or match[2])

"""The handler of COMMENT ON."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from skipstone.common.identifiers import fold_case
from skipstone.errors import ConflictError, ProgrammingError
from skipstone.model.schema.definitions import Index, Relation, Table, View
from skipstone.model.schema.schema_objects import SchemaObject
from skipstone.model.state.change import Change
from skipstone.model.state.name_resolution import Namespace, check_not_index_table
from skipstone.model.state.snapshot import Snapshot
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.parser.schema_objects import KINDS, CommentOn
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.column_definitions import with_column
from skipstone.statements.ddl.indexes.definition import find_index
from skipstone.statements.ddl.schema_objects import named_object
from skipstone.statements.ddl.temp_objects import run_temp_ddl
from skipstone.statements.ddl.views import check_view
from skipstone.statements.results import StatementResult


def comment_on(
    context: TransactionContext, statement: CommentOn, params: Params
) -> StatementResult:
    if is_on_temporary(context.namespace, statement):
        run_temp_ddl(context, _owner_name(statement), statement.text)
        return StatementResult()
    context.transaction.check_writable()
    target, comment = commented(context.namespace, statement), statement.comment
    edit: Callable[[Any], Any] = partial(replace, comment=comment)
    if statement.kind == "COLUMN":
        assert isinstance(target, Table | View)
        edit = _column_editor(context, target, statement.name[-1], comment)

    def pending_op(snapshot: Snapshot) -> Change:
        if (old := snapshot.definitions.by_id.get(target.id)) is None:
            raise ConflictError(f'Another transaction has dropped "{target.name}".')
        return Change("COMMENT", [edit(old)], [old])

    context.transaction.apply(pending_op)
    return StatementResult()


def _owner_name(statement: CommentOn) -> tuple[str, ...]:
    return statement.name[:-1] if statement.kind == "COLUMN" else statement.name


def is_on_temporary(namespace: Namespace, statement: CommentOn) -> bool:
    name = _owner_name(statement)
    return (
        bool(name)
        and statement.kind in ("TABLE", "VIEW", "COLUMN")
        and namespace.is_temporary(name)
    )


def commented(namespace: Namespace, statement: CommentOn) -> Relation | Index | SchemaObject:
    """Return the definition that is to have the comment. For a column, that is its relation."""
    if not (name := _owner_name(statement)):
        raise ProgrammingError("Name the column with its table, as in t.c.")
    if statement.kind in KINDS:
        return named_object(namespace, statement.kind, name)
    if statement.kind == "INDEX":
        return find_index(namespace, name, None)[1]
    check_not_index_table(relation := namespace.find(name))
    if isinstance(relation, View) and statement.kind != "TABLE":
        return relation
    if relation and statement.kind.endswith("VIEW"):
        raise ProgrammingError(f'"{relation.name}" is a table, not a view.')
    return namespace.table(name)


def _column_editor(
    context: TransactionContext, relation: Relation, name: str, comment: str | None
) -> Callable[[Any], Relation]:
    """Return the function that gives a version of the relation the comment on a column."""
    if isinstance(relation, Table):
        relation.check_changeable()
        return lambda table: with_column(table, replace(table.column(name), comment=comment))
    names = {fold_case(each): each for each, _ in check_view(context, relation)}
    if (column := names.get(fold_case(name))) is None:
        raise ProgrammingError(f'View "{relation.name}" has no column "{name}".')

    def edit(view: View) -> View:
        comments = {**view.column_comments, column: comment}
        return replace(view, column_comments={n: c for n, c in comments.items() if c is not None})

    return edit

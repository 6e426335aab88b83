"""CREATE VIEW."""

from dataclasses import replace
from functools import partial

from skipstone.common.identifiers import TEMP, fold_case, new_id
from skipstone.engine.cursor import Columns
from skipstone.engine.private_api import Params
from skipstone.errors import ProgrammingError
from skipstone.model.schema.definitions import Dependency, Relation, View
from skipstone.model.state.change import Change
from skipstone.model.state.snapshot import Snapshot
from skipstone.sql.ast_statements import CreateView
from skipstone.sql.codegen.ddl import create_relation, full_name
from skipstone.sql.lexer.name_scan import words_in
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import creation, occupant, parts_to_remove
from skipstone.statements.ddl.temp_objects import define_privately
from skipstone.statements.results import StatementResult


def create_view(
    context: TransactionContext, statement: CreateView, params: Params
) -> StatementResult:
    namespace, name = context.namespace, statement.name[-1]
    if statement.temporary:
        if not (statement.if_not_exists and fold_case(name) in namespace.private.relations):
            view = View(new_id(), TEMP, name, statement.query, statement.aliases)
            define_privately(context, statement.name, statement.text, view=view)
        return StatementResult()

    schema, flags = (
        namespace.schema_for_new(statement.name),
        (statement.or_replace, statement.if_not_exists),
    )
    old = occupant(context.snapshot, schema, name, "view", *flags)
    if old and statement.if_not_exists:
        return StatementResult()
    view = View(old.id if old else new_id(), schema, name, statement.query, statement.aliases)
    view = context.owning(view)
    check_view(context, view)
    context.transaction.apply(lambda now: creation(now, "CREATE VIEW", view, old=old))
    if old:
        context.refreshed += check_readers(context, view)
    return StatementResult()


def check_readers(context: TransactionContext, relation: Relation) -> list[View]:
    """The materialized views that read what was just replaced. They may now need other tables."""
    readers = list(context.snapshot.definitions.views_of(relation))
    for view in readers:
        try:
            check_view(context, view)
        except ProgrammingError as error:
            if view.is_advised:
                context.transaction.apply(partial(_dropping, view=view))
                continue
            raise ProgrammingError(
                f'Materialized view "{view.name}" needs "{relation.name}" as it is: {error}'
            ) from None
        if (needs := context.views.needs(view)) != view.needs:
            context.transaction.apply(partial(_with_needs, view_id=view.id, needs=needs))
    return readers


def _dropping(snapshot: Snapshot, view: View) -> Change:
    return Change("DROP MATERIALIZED VIEW", remove=parts_to_remove(snapshot, view))


def _with_needs(snapshot: Snapshot, view_id: str, needs: tuple[Dependency, ...]) -> Change | None:
    view = snapshot.definitions.by_id.get(view_id)
    if not (isinstance(view, View) and view.materialization):
        return None
    new = replace(view, materialization=replace(view.materialization, needs=needs))
    return Change("ALTER VIEW", [new], [view])


def check_view(context: TransactionContext, view: View) -> Columns:
    """Try the view where no temporary object exists, since every connection must read it."""
    trial, mirrored = replace(view, name=f"trial_{new_id()}"), context.mirrored
    with context.engine.cursor() as cursor:
        try:
            with (
                mirrored.showing(cursor, view.sql),
                mirrored.files_of(cursor, view.sql),
                cursor.transaction(),
            ):
                cursor.run(create_relation(trial, checked=True))
                columns = cursor.columns(f"FROM {full_name(trial)}")
                cursor.run(f"DROP VIEW {full_name(trial)}")
            return columns or []
        except ProgrammingError as error:
            if words_in(view.sql).names & context.namespace.private.names:
                hint = "A view of the lake cannot use temporary objects; CREATE TEMP VIEW can."
                raise ProgrammingError(f"{error}\n{hint}") from None
            raise

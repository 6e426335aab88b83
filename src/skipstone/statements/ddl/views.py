"""The handler of CREATE VIEW, and the checks that a view's query is valid.

`check_dependent_views` also checks again the materialized views that read a table or view which has
been replaced.
"""

from dataclasses import replace
from functools import partial

from skipstone.common.identifiers import TEMP, fold_case, new_id
from skipstone.engine.cursor import Columns
from skipstone.errors import ProgrammingError
from skipstone.model.schema.definitions import Dependency, Relation, View
from skipstone.model.state.change import Change
from skipstone.model.state.snapshot import Snapshot
from skipstone.sql.ast_statements import CreateView
from skipstone.sql.codegen.ddl import create_view as view_ddl
from skipstone.sql.codegen.ddl import full_name
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.parameters import Params
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import check_name_available, creation_change, entries_to_remove
from skipstone.statements.ddl.temp_objects import run_temp_ddl
from skipstone.statements.results import StatementResult


def create_view(
    context: TransactionContext, statement: CreateView, params: Params
) -> StatementResult:
    """Create or replace a view, of the lake or temporary."""
    namespace, name = context.namespace, statement.name[-1]
    if statement.temporary:
        if not (statement.if_not_exists and fold_case(name) in namespace.temp_objects.relations):
            view = View(new_id(), TEMP, name, statement.query, statement.aliases)
            run_temp_ddl(context, statement.name, statement.text, view=view)
        return StatementResult()

    schema = namespace.schema_for_new(statement.name)
    flags = statement.or_replace, statement.if_not_exists
    old = check_name_available(context.snapshot, schema, name, "view", *flags)
    if old and statement.if_not_exists:
        return StatementResult()
    view = View(old.id if old else new_id(), schema, name, statement.query, statement.aliases)
    view = context.with_creator(view)
    check_view(context, view)
    context.transaction.apply(
        lambda snapshot: creation_change(snapshot, "CREATE VIEW", view, old=old)
    )
    if old:
        context.refreshed_views += check_dependent_views(context, view)
    return StatementResult()


def check_dependent_views(context: TransactionContext, relation: Relation) -> list[View]:
    """Check the materialized views that read a relation which was just replaced. Return them."""
    return check_matviews(
        context, list(context.snapshot.definitions.views_of(relation)), relation.name
    )


def check_matviews(context: TransactionContext, readers: list[View], changed: str) -> list[View]:
    """Check the materialized views that use what has just changed, and return them.

    Their dependencies are updated, since they may now read other tables. A view that no longer
    binds is an error, unless the advisor made it: then it is dropped.
    """
    for view in readers:
        try:
            check_view(context, view)
        except ProgrammingError as error:
            if view.is_advised:
                context.transaction.apply(partial(_dropping, view=view))
                continue
            raise ProgrammingError(
                f'Materialized view "{view.name}" needs "{changed}" as it is: {error}'
            ) from None
        if (dependencies := context.matviews.dependencies(view)) != view.dependencies:
            context.transaction.apply(
                partial(_with_dependencies, view_id=view.id, dependencies=dependencies)
            )
    return readers


def _dropping(snapshot: Snapshot, view: View) -> Change:
    return Change("DROP MATERIALIZED VIEW", remove=entries_to_remove(snapshot, view))


def _with_dependencies(
    snapshot: Snapshot, view_id: str, dependencies: tuple[Dependency, ...]
) -> Change | None:
    view = snapshot.definitions.by_id.get(view_id)
    if not (isinstance(view, View) and view.materialization):
        return None
    new = replace(view, materialization=replace(view.materialization, dependencies=dependencies))
    return Change("ALTER VIEW", [new], [view])


def check_view(context: TransactionContext, view: View) -> Columns:
    """Return the view's columns, or raise if its query does not bind.

    The view is tried on a cursor with no temporary objects, since every connection must read it.
    """
    trial, shadow_catalog = replace(view, name=f"trial_{new_id()}"), context.shadow_catalog
    with context.engine.cursor() as cursor:
        try:
            with (
                shadow_catalog.showing(cursor, view.sql),
                shadow_catalog.files_as_views(cursor, view.sql),
                cursor.transaction(),
            ):
                cursor.run(view_ddl(trial, checked=True))
                columns = cursor.columns(f"FROM {full_name(trial)}")
                cursor.run(f"DROP VIEW {full_name(trial)}")
            return columns or []
        except ProgrammingError as error:
            if scan_names(view.sql).names & context.namespace.temp_objects.names:
                hint = "A view of the lake cannot use temporary objects; CREATE TEMP VIEW can."
                raise ProgrammingError(f"{error}\n{hint}") from None
            raise

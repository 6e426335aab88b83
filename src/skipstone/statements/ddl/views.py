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
from skipstone.statements.context.transaction_context import StatementResult, TransactionContext
from skipstone.statements.ddl.common import creation, occupant, parts_to_remove
from skipstone.statements.ddl.temp_objects import define_privately


def create_view(
    session: TransactionContext, statement: CreateView, params: Params
) -> StatementResult:
    namespace, name = session.namespace, statement.name[-1]
    if statement.temporary:
        if not (statement.if_not_exists and fold_case(name) in namespace.private.relations):
            view = View(new_id(), TEMP, name, statement.query, statement.aliases)
            define_privately(session, statement.name, statement.text, view=view)
        return StatementResult()

    schema, flags = (
        namespace.schema_for_new(statement.name),
        (statement.or_replace, statement.if_not_exists),
    )
    old = occupant(session.snapshot, schema, name, "view", *flags)
    if old and statement.if_not_exists:
        return StatementResult()
    view = View(old.id if old else new_id(), schema, name, statement.query, statement.aliases)
    view = session.owning(view)
    check_view(session, view)
    session.transaction.apply(lambda now: creation(now, "CREATE VIEW", view, old=old))
    if old:
        session.refreshed += check_readers(session, view)
    return StatementResult()


def check_readers(session: TransactionContext, relation: Relation) -> list[View]:
    """The materialized views that read what was just replaced. They may now need other tables."""
    readers = list(session.snapshot.definitions.views_of(relation))
    for view in readers:
        try:
            check_view(session, view)
        except ProgrammingError as error:
            if view.is_advised:
                session.transaction.apply(partial(_dropping, view=view))
                continue
            raise ProgrammingError(
                f'Materialized view "{view.name}" needs "{relation.name}" as it is: {error}'
            ) from None
        if (needs := session.views.needs(view)) != view.needs:
            session.transaction.apply(partial(_with_needs, view_id=view.id, needs=needs))
    return readers


def _dropping(snapshot: Snapshot, view: View) -> Change:
    return Change("DROP MATERIALIZED VIEW", remove=parts_to_remove(snapshot, view))


def _with_needs(snapshot: Snapshot, view_id: str, needs: tuple[Dependency, ...]) -> Change | None:
    view = snapshot.definitions.by_id.get(view_id)
    if not (isinstance(view, View) and view.materialization):
        return None
    new = replace(view, materialization=replace(view.materialization, needs=needs))
    return Change("ALTER VIEW", [new], [view])


def check_view(session: TransactionContext, view: View) -> Columns:
    """Try the view where no temporary object exists, since every connection must read it."""
    trial, mirrored = replace(view, name=f"trial_{new_id()}"), session.mirrored
    with session.engine.link() as link:
        try:
            with (
                mirrored.showing(link, view.sql),
                mirrored.files_of(link, view.sql),
                link.transaction(),
            ):
                link.run(create_relation(trial, checked=True))
                columns = link.columns(f"FROM {full_name(trial)}")
                link.run(f"DROP VIEW {full_name(trial)}")
            return columns or []
        except ProgrammingError as error:
            if words_in(view.sql).names & session.namespace.private.names:
                hint = "A view of the lake cannot use temporary objects; CREATE TEMP VIEW can."
                raise ProgrammingError(f"{error}\n{hint}") from None
            raise

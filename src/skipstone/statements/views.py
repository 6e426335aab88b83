"""CREATE VIEW."""

from dataclasses import replace

from skipstone.engine.native import Params
from skipstone.errors import ProgrammingError
from skipstone.model.definitions import View
from skipstone.model.names import TEMP, fold, new_id
from skipstone.sql.ddl import create_relation
from skipstone.sql.statements import CreateView
from skipstone.sql.words import words_in
from skipstone.statements.creation import creation, is_needless
from skipstone.statements.session import Outcome, Session


def create_view(session: Session, statement: CreateView, params: Params) -> Outcome:
    snapshot, shapes = session.outlook.pin()
    namespace, name = shapes.namespace, statement.name[-1]
    if statement.temporary:
        view = View(new_id(), TEMP, name, statement.query, statement.aliases)
        is_new = not (statement.if_not_exists and fold(name) in namespace.private.relations)
        with session.engine.home() as home, session.reader.files_of(home, view.sql):
            home.run_as_written(statement.text)
        session.outlook.reread_private(view=view if is_new else None)
        return Outcome()

    view = View(
        new_id(), namespace.schema_for_new(statement.name), name, statement.query, statement.aliases
    )
    flags = statement.or_replace, statement.if_not_exists
    if not is_needless(snapshot, view.schema, name, "view", *flags):
        _check(session, view)
        session.commit(lambda latest: creation(latest, view, *flags))
    return Outcome()


def _check(session: Session, view: View) -> None:
    """Try the view where no temporary object exists, since every connection must read it."""
    with session.engine.link() as link:
        try:
            with session.reader.files_of(link, view.sql), link.transaction(keep=False):
                link.run(create_relation(replace(view, name=f"trial_{view.id}"), checked=True))
        except ProgrammingError as error:
            if words_in(view.sql).names & session.outlook.namespace().private.names:
                hint = "A view of the lake cannot use temporary objects; CREATE TEMP VIEW can."
                raise ProgrammingError(f"{error}\n{hint}") from None
            raise

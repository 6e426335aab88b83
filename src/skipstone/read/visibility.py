"""Filters the lake's definitions down to those on which a user has a privilege.

The planner and DuckDB are shown no others, so no statement can read, list or hint at the rest. A
view that is granted without all that it reads becomes a *definer-rights view*: only its columns
show, and its rows are read with its creator's privileges.

The checks that raise AccessError for a missing privilege are here too. Where privileges are None,
the user is the lake's owner, who opened its files directly and is not restricted.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

from skipstone.common.identifiers import fold_case
from skipstone.errors import AccessError, Error
from skipstone.model.schema.definitions import (
    DefinerView,
    Definition,
    Index,
    IndexTable,
    Relation,
    Schema,
    Table,
    View,
)
from skipstone.model.schema.schema_objects import SchemaObject
from skipstone.model.state.privileges import ADMIN, ROW_PRIVILEGES, Privilege, UserPrivileges
from skipstone.model.state.snapshot import Definitions
from skipstone.plan.analysis.analyzed_query import AnalyzedQuery
from skipstone.plan.analysis.sql_template import FileName
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.quoting import identifier

if TYPE_CHECKING:
    from skipstone.read.matviews.registry import MatviewRegistry


R = TypeVar("R", bound=Relation)


def refusal(privileges: UserPrivileges, need: str) -> AccessError:
    return AccessError(f'User "{privileges.user.name}" needs {need}.')


def granted_object(definitions: Definitions, relation: Relation) -> Relation:
    """Return the current definition of the object whose grants apply to `relation`.

    For an index's table or view, that is the indexed table.
    """
    id_ = relation.id
    if isinstance(relation, IndexTable):
        index = definitions.by_id[relation.index_id]
        id_ = index.table_id if isinstance(index, Index) else id_
    elif isinstance(relation, View) and relation.index:
        id_ = relation.index.table_id
    found = definitions.by_id.get(id_)
    return found if isinstance(found, Table | View) else relation


def require(
    privileges: UserPrivileges, privilege: Privilege, relation: Relation, definitions: Definitions
) -> None:
    if not privileges.may(
        privilege, relation := granted_object(definitions, relation), definitions
    ):
        raise refusal(privileges, f'{privilege} on "{relation.name}"')


def readable(
    privileges: UserPrivileges | None, relations: Iterable[R], definitions: Definitions
) -> list[R]:
    """Return the relations that the user has SELECT on. The lake's owner (None) may read all."""
    return [
        each
        for each in relations
        if privileges is None
        or privileges.may(Privilege.SELECT, granted_object(definitions, each), definitions)
    ]


def require_admin(privileges: UserPrivileges | None) -> None:
    if privileges and not privileges.is_admin:
        raise refusal(privileges, "the role admin")


def may_see_deleted_values(privileges: UserPrivileges | None) -> bool:
    """Whether a report may have values that only deleted rows had, such as the bounds of a file.

    Those rows may be older than a grant. Owning the table is not enough, since whoever may read a
    table may own a clone of it, which has the same files.
    """
    return privileges is None or privileges.is_admin


def is_self_contained(analyzed: AnalyzedQuery) -> bool:
    """Whether the query needs neither DuckDB's copy of the definitions, nor any user's file."""
    reads_files = analyzed.opens_paths or any(isinstance(each, FileName) for each in analyzed.parts)
    return not (analyzed.unplannable_reason or analyzed.reads_catalog or reads_files)


class VisibilityFilter:
    """Works out which definitions one user may see.

    Args:
        views: The registry for all the `definitions`, unfiltered. It analyzes the views.
    """

    def __init__(
        self, definitions: Definitions, privileges: UserPrivileges, views: MatviewRegistry
    ) -> None:
        self._all, self._privileges, self._views = definitions, privileges, views
        self._unreadable = {
            name for (_, name), each in definitions.relations.items() if not self._may_read(each)
        }

    def definitions(self, opened: str = "") -> Definitions:
        """Return the definitions that the user sees.

        If the definitions are wanted for reading a definer-rights view that this user created,
        `opened` is that view's id. Otherwise it is "".
        """

        def may_expand(view: View) -> bool:
            """Whether the view's text may be expanded.

            Inside a definer-rights view, the text of another user's view may not, unless that user
            is an admin. They could change the text, and so read with this user's privileges.
            """
            creator = self._privileges.acl.privileges_of(view.creator_id or ADMIN.id)
            is_trusted = not opened or creator.is_admin or creator is self._privileges
            return is_trusted and self._may_run(view)

        visible: dict[str, Definition] = {}
        for id_, each in self._all.by_id.items():
            if isinstance(each, View) and (id_ == opened or self._may_read(each)):
                visible[id_] = (
                    each if id_ == opened or may_expand(each) else self._as_definer_view(each)
                )
            elif self._is_visible(each):
                visible[id_] = each
        schemas_in_use = {
            fold_case(each.schema)
            for each in visible.values()
            if isinstance(each, Table | View | SchemaObject)
        }
        visible |= {
            each.id: each for name, each in self._all.schemas.items() if name in schemas_in_use
        }
        visible.pop("", None)  # the default schema is always there
        others = (each for each in self._all.materialized if each.id not in visible)
        return Definitions(visible.values(), unlisted=filter(self._may_run, others))

    def _is_visible(self, definition: Definition) -> bool:
        privileges = self._privileges
        if isinstance(definition, Index):
            return self._may_read(self._all.table(definition.table_id))
        if isinstance(definition, SchemaObject):
            return privileges.may(Privilege.USAGE, definition, self._all)
        if isinstance(definition, Schema):
            is_granted = any(privileges.holds(each, definition.id) for each in ROW_PRIVILEGES)
            return is_granted or privileges.may_create_in(definition)
        is_table = isinstance(definition, Table)
        return is_table and any(
            privileges.may(each, definition, self._all) for each in ROW_PRIVILEGES
        )

    def _may_read(self, relation: Relation | None) -> bool:
        return relation is not None and self._privileges.may(
            Privilege.SELECT, granted_object(self._all, relation), self._all
        )

    def _may_run(self, view: View) -> bool:
        """Whether the user may read everything that the view's query reads."""
        names = scan_names(view.sql).names
        objects = [each for (_, _, name), each in self._all.objects.items() if name in names]
        if not all(map(self._is_visible, objects)):
            return False
        named = (each for (_, name), each in self._all.relations.items() if name in names)
        reads_tables = not objects and all(isinstance(each, Table) for each in named)
        if reads_tables and names.isdisjoint(self._unreadable):
            return True
        if (analyzed := self._analyze(view)) is None:
            return False
        return all(self._may_read(each) for each in analyzed.relations if each.id != view.id)

    def _as_definer_view(self, view: View) -> DefinerView:
        """Return a stand-in for the view that has its columns, but not its text."""
        analyzed = self._analyze(view)
        columns = (
            self._views.columns_of(analyzed) if analyzed and is_self_contained(analyzed) else None
        )
        items = (f"CAST(NULL AS {t.text}) AS {identifier(name)}" for name, t in columns or ())
        return DefinerView(
            view.id, view.schema, view.name, f"SELECT {', '.join(items) or 'NULL'} LIMIT 0",
            creator_id=view.creator_id, was_materialized=view.materialization is not None,
        )  # fmt: skip

    def _analyze(self, view: View) -> AnalyzedQuery | None:
        try:
            return self._views.analyze(view)
        except Error:
            return None

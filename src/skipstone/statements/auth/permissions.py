"""What each statement needs of a remote user. One with no rule here is the owner's alone.

Reading needs none: the planner checks each table that it is about to read.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from skipstone.common.identifiers import Name, fold_case
from skipstone.engine.sandbox import NO_FILES, OWN_SETTINGS
from skipstone.errors import AccessError, ProgrammingError
from skipstone.model.schema.definitions import Relation
from skipstone.model.state.privileges import WHOLE_ACCOUNT, Privilege, UserPrivileges
from skipstone.read.visibility import governing, refusal, require, require_admin
from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.name_scan import words_in
from skipstone.sql.parser import accounts as ac
from skipstone.sql.parser import hive
from skipstone.sql.parser.alter import Rename, parse_alteration
from skipstone.sql.parser.update_delete_merge import parse_modification
from skipstone.statements.admin import settings, warehouses
from skipstone.statements.auth.function_allowlist import screen
from skipstone.statements.auth.name_hijacking import check_new_name, check_new_view
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.indexes.definition import indexes_named
from skipstone.statements.ddl.indexes.hive_aggregate import find_aggregate

_SELECT, _INSERT = Privilege.SELECT, Privilege.INSERT
_UPDATE, _DELETE = Privilege.UPDATE, Privilege.DELETE

# They show only what the user sees.
_FOR_ANYONE = (
    st.Query, st.Explain, st.SetVariable, st.ShowDatabases, st.ShowMaterializedViews,
    st.ShowWarehouses, ac.ShowAccounts,
)  # fmt: skip
_FOR_READERS = (st.ShowFiles, st.ShowHistory, st.ShowIndexes, st.ShowLayouts, st.ShowPartitions)
_FOR_CREATORS = (st.Optimize, st.RefreshTable, st.Rekey, st.Restore, st.RotateKeys, st.Vacuum)
_FOR_ADMINS = (
    st.Advise, st.AlterWarehouse, st.Checkpoint, st.CreateWarehouse, st.DropWarehouse, st.ShowKeys,
    st.ShowQueries, st.ShowUsage, ac.ChangeGrants, ac.ShowPrincipals,
)  # fmt: skip
_WITH_FILES = (st.CopyFrom, st.CopyTo, st.CreateExternalTable, st.LoadData)
_MISSING = re.compile(r'(?:table|view|schema) (?:with name )?"?(.+?)"? does not exist')
_WRITE_MODES = {
    "append": (_INSERT,),
    "upsert": (_INSERT, _UPDATE),
    "overwrite": (_INSERT, _DELETE),
    "overwrite_partitions": (_INSERT, _DELETE),
}


class Permissions:
    def __init__(self, context: TransactionContext, privileges: UserPrivileges) -> None:
        """From here on, the session has the `rights` as far as they reach the version it reads."""
        self._context, self._latest_privileges = context, privileges
        self._privileges = privileges.at(context.snapshot.version)
        context.planner_state.follow(self._privileges)
        self._all = context.snapshot.definitions

    @contextmanager
    def running(self, statement: st.Statement) -> Iterator[None]:
        screen(self._context.engine, statement.text)
        if not isinstance(statement, st.Set):  # so that RESET is still possible
            self._check_warehouse()
        with self._explaining_late_grants(statement.text):
            try:
                self._check(statement)
                yield
            except ProgrammingError as error:
                self._blame_the_unseen(statement.text, str(error))
                raise

    def check_write(self, name: Name, mode: str) -> None:
        """For rows that come from outside SQL."""
        self._check_warehouse()
        if self._find(name):
            self.on(name, *_WRITE_MODES[mode])
        else:
            self._create(name, or_replace=False)

    def check_alter(self, relation: Relation) -> None:
        """For a write that adds columns."""
        self._own(relation)

    def on(self, name: Name | None, *privileges: Privilege) -> None:
        if relation := name and self._find(name):
            for privilege in privileges:
                require(self._privileges, privilege, relation, self._all)

    def _check(self, statement: st.Statement) -> None:
        match statement:
            case _ if isinstance(statement, _FOR_ANYONE) or self._is_temporary(statement):
                pass
            case _ if isinstance(statement, _FOR_READERS):
                self.on(statement.table, _SELECT)
            case st.Alter():
                self._alter(statement)
            case _ if isinstance(statement, _FOR_CREATORS) and statement.table:
                self._own(self._find(statement.table))
            case _ if isinstance(statement, (*_FOR_CREATORS, *_FOR_ADMINS)):
                require_admin(self._privileges)
            case st.Insert():
                self.on(statement.table, *_needs_of(statement))
            case st.Modify():
                verbs = {each.verb for each in parse_modification(statement.text).actions}
                self.on(statement.table, *(each for each in Privilege if each in verbs), _SELECT)
            case st.Truncate():
                self.on(statement.table, _DELETE)
            case st.CreateTable() | st.CreateMaterializedView():
                self._create(statement.name, statement.or_replace)
            case st.CreateView():
                self._create(statement.name, statement.or_replace)
                schema = self._context.namespace.schema_for_new(statement.name)
                check_new_view(self._context, self._privileges, schema, statement.query)
            case st.CloneTable():
                self.on(statement.source, _SELECT)
                self._create(statement.name, statement.or_replace)
            case st.Undrop():
                self._create(statement.table, or_replace=False)
            case st.CreateSchema() if not self._privileges.holds(Privilege.CREATE, WHOLE_ACCOUNT):
                raise refusal(self._privileges, "CREATE on the account")
            case st.CreateSchema():
                pass
            case st.CreateIndex() if not (statement.hive and statement.hive.location):
                self._own(self._find(statement.table))
            case st.ExplainIndex():
                self._check(statement.statement)
            case st.RebuildIndex() | st.SetIndexProperties() | st.Drop(kind="INDEX"):
                self._own_index(statement.name, statement.table)
            case st.ShowIndexProperties():
                self.on(statement.table, _SELECT)
            case st.Drop(kind="SCHEMA"):
                self._own_schema(fold_case(statement.name[-1]))
            case st.Drop(kind="TABLE" | "VIEW" | "MATERIALIZED VIEW") | st.RefreshView():
                self._own(self._find(statement.name))
            case st.Set():
                _check_setting(statement.name)
            case ac.PrincipalStatement() if self._is_of_this_account(statement):
                if not (isinstance(statement, ac.SetPassword) and self._is_user(statement.name)):
                    require_admin(self._privileges)
            case ac.ShowGrants(grantee=grantee):
                if grantee and (grantee.kind == "role" or not self._is_user(grantee.name)):
                    require_admin(self._privileges)
            case st.CreateTemporary() | st.Drop():
                raise AccessError("A remote user cannot have macros.")
            case _ if isinstance(statement, (*_WITH_FILES, st.CreateIndex)):
                raise AccessError(NO_FILES)
            case _:
                raise AccessError("Only a local connection to the lake can run this statement.")

    def _is_temporary(self, statement: st.Statement) -> bool:
        """Whether it changes a temporary table. Other statements pass such a namesake over."""
        match statement:
            case st.Insert() | st.Modify() | st.Truncate() | st.Alter():
                return self._context.namespace.is_temporary(statement.table)
            case st.Drop(kind="TABLE" | "VIEW"):
                return self._context.namespace.is_temporary(statement.name)
            case st.CreateTemporary(is_macro=False) | st.CreateView(temporary=True):
                return True
        return False

    def _find(self, name: Name) -> Relation | None:
        """What the statement will find; or else what it would, if the user saw all."""
        namespace = self._context.namespace
        return namespace.find(name) or replace(namespace, definitions=self._all).find(name)

    def _own(self, relation: Relation | None) -> None:
        if relation and not self._privileges.owns(relation := governing(self._all, relation)):
            raise refusal(self._privileges, f'to be an admin, or to have created "{relation.name}"')

    def _own_index(self, name: Name, table: Name | None) -> None:
        namespace = self._context.namespace
        if table:
            self._own(self._find(table))
        else:
            self._own(find_aggregate(namespace, name, None))
            for owner, _ in indexes_named(namespace, name, None)[0]:
                self._own(owner)

    def _create(self, name: Name, or_replace: bool) -> None:
        schema = self._all.schemas[key := fold_case(self._context.namespace.schema_for_new(name))]
        if not self._privileges.may_create_in(schema):
            raise refusal(self._privileges, f'CREATE on the schema "{schema.name}"')
        if or_replace:
            self._own(self._all.relations.get((key, fold_case(name[-1]))))
        check_new_name(self._context, self._privileges, schema.name, name[-1])

    def _alter(self, statement: st.Alter) -> None:
        self._own(relation := self._find(statement.table))
        if relation and isinstance(
            to := parse_alteration(statement.text, statement.rest_at), Rename
        ):
            check_new_name(self._context, self._privileges, relation.schema, to.name)

    def _own_schema(self, name: str) -> None:
        """And all that it holds."""
        if (schema := self._all.schemas.get(name)) and not self._privileges.owns(schema):
            raise refusal(self._privileges, f'to be an admin, or to have created "{schema.name}"')
        inside = (each for (its, _), each in self._all.relations.items() if its == name)
        if not all(self._privileges.owns(governing(self._all, each)) for each in inside):
            raise refusal(self._privileges, f'to be an admin, or to have created all in "{name}"')

    def _check_warehouse(self) -> None:
        if (name := self._context.connection_state.compute.name) and not self._privileges.is_admin:
            warehouses.usable(self._context.lake, self._context.privileges, name)

    def _is_user(self, name: str) -> bool:
        return fold_case(name) == fold_case(self._privileges.user.name)

    def _is_of_this_account(self, statement: ac.PrincipalStatement) -> bool:
        return fold_case(statement.account or "") in (
            "",
            fold_case(self._context.lake.account.name),
        )

    @contextmanager
    def _explaining_late_grants(self, text: str) -> Iterator[None]:
        try:
            yield
        except AccessError as error:
            names, version = words_in(text).names, self._context.snapshot.version
            named = (each for (_, name), each in self._all.relations.items() if name in names)
            if any(
                (self._latest_privileges.reads_since(t, self._all) or 0) > version for t in named
            ):
                hint = "SELECT was granted after this transaction began. Begin another."
                raise AccessError(f"{error} {hint}") from None
            raise

    def _blame_the_unseen(self, text: str, message: str) -> None:
        """What the user does not see seems not to exist. It is more help to say why."""
        seen = self._context.namespace.definitions
        if found := _MISSING.search(fold_case(message.partition("\n")[0])):
            unseen = {name for _, name in self._all.relations.keys() - seen.relations.keys()}
            unseen |= self._all.schemas.keys() - seen.schemas.keys()
            for name in sorted(unseen & words_in(text).names & {found[1], *found[1].split(".")}):
                raise refusal(self._privileges, f'a privilege on "{name}"') from None


def _needs_of(insert: st.Insert) -> Iterator[Privilege]:
    yield _INSERT
    verb = insert.on_conflict and insert.on_conflict.verb
    if verb in ("REPLACE", "UPDATE"):
        yield _UPDATE
    if verb == "UPDATE" or insert.returning is not None:
        yield _SELECT
    if insert.destination and insert.destination.overwrites:
        yield _DELETE


def _check_setting(name: str) -> None:
    if not (name in settings.OWN or name in OWN_SETTINGS or name.startswith(hive.SETTINGS)):
        allowed = ", ".join(sorted([*settings.OWN, *OWN_SETTINGS]))
        raise AccessError(f'A remote user cannot set "{name}", but only {allowed}.')

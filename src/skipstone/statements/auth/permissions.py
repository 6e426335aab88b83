"""The privileges that each kind of statement needs of a remote user.

A remote user is one who has logged in to a server. A statement with no rule here is refused, even
to an admin. Only the lake's local owner can run it, whose statements never come here. SELECT on the
tables that a query reads is not checked here: the planner checks each one that it is about to read.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from skipstone.common.identifiers import Name, fold_case
from skipstone.engine.error_translation import missing_name
from skipstone.engine.sandbox import NO_FILES, REMOTE_USER_SETTINGS
from skipstone.errors import AccessError, ProgrammingError
from skipstone.model.schema.definitions import Index, Relation, Schema, Table, View
from skipstone.model.schema.schema_objects import ObjectKind, SchemaObject
from skipstone.model.state.dependencies import tables_using
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.state.privileges import WHOLE_ACCOUNT, Privilege, UserPrivileges
from skipstone.read.visibility import granted_object, refusal, require, require_admin
from skipstone.sql import ast_statements as st
from skipstone.sql.codegen import sequence_calls
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.parser import accounts as ac
from skipstone.sql.parser import alter as al
from skipstone.sql.parser import hive
from skipstone.sql.parser.schema_objects import KINDS, CommentOn, CreateObject, OwnSequence
from skipstone.sql.parser.session import Attach, Deallocate, Detach, Execute, Prepare
from skipstone.sql.parser.table_elements import AnyConstraint
from skipstone.sql.parser.update_delete_merge import parse_modification
from skipstone.statements.admin import settings, warehouses
from skipstone.statements.auth.function_allowlist import check_allowed
from skipstone.statements.auth.name_hijacking import check_new_name, check_new_view
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.comments import commented, is_on_temporary
from skipstone.statements.ddl.indexes.definition import indexes_named
from skipstone.statements.ddl.indexes.hive_aggregate import find_aggregate
from skipstone.statements.ddl.schema_objects import find_named
from skipstone.statements.ddl.temp_objects import table_of_temp_index

_SELECT, _INSERT = Privilege.SELECT, Privilege.INSERT
_UPDATE, _DELETE = Privilege.UPDATE, Privilege.DELETE

# These need no privilege, since they show only what is visible to the user, or run statements that
# are checked in their turn.
_FOR_ANYONE = (
    st.Query, st.Explain, st.SetVariable, st.ShowDatabases, st.ShowMaterializedViews,
    st.ShowWarehouses, ac.ShowAccounts, st.Analyze, st.MultiInsert, Prepare, Execute, Deallocate,
)  # fmt: skip
# These need SELECT on the table, if they name one.
_FOR_READERS = (
    st.ShowFiles, st.ShowHistory, st.ShowIndexes, st.ShowLayouts, st.ShowPartitions, st.ShowStorage,
    st.ShowCreate, st.ShowTableDetails, st.ShowTableProperties,
)  # fmt: skip
# These are for the creator of the table that they name, or an admin. With no table, only an admin.
_FOR_CREATORS = (
    st.CacheTable, st.Optimize, st.RefreshTable, st.Rekey, st.Restore, st.RotateKeys, st.Vacuum,
)  # fmt: skip
_FOR_ADMINS = (
    st.Advise, st.AlterWarehouse, st.Checkpoint, st.CreateWarehouse, st.DropWarehouse, st.ShowKeys,
    st.ShowCaches, st.ShowQueries, st.ShowUsage, ac.ChangeGrants, ac.ShowPrincipals,
    st.AlterLake, st.ShowTuning,
)  # fmt: skip
_WITH_FILES = (
    st.CopyFrom,
    st.CopyTo,
    st.CreateExternalTable,
    st.LoadData,
    st.InsertDirectory,
    Attach,
    Detach,
)
_WRITE_MODES = {
    "append": (_INSERT,),
    "upsert": (_INSERT, _UPDATE),
    "overwrite": (_INSERT, _DELETE),
    "overwrite_partitions": (_INSERT, _DELETE),
}


class Permissions:
    """Checks one statement, or one write from the API, against a remote user's privileges.

    A grant of SELECT does not reach versions from before it was made. So the privileges are first
    narrowed to the version that the transaction reads, and the planner is given the narrowed ones.
    """

    def __init__(self, context: TransactionContext, privileges: UserPrivileges) -> None:
        self._context, self._latest_privileges = context, privileges
        self._privileges = privileges.at(context.snapshot.version)
        context.planner_state.set_privileges(self._privileges)
        self._all_definitions = context.snapshot.definitions

    @contextmanager
    def running(self, statement: st.Statement) -> Iterator[None]:
        """Check the statement, and wrap its run to explain errors that privileges have caused."""
        for text in (statement.text, *self._macro_bodies(statement.text)):
            check_allowed(self._context.engine, text)
        if not isinstance(statement, st.Set):  # so that RESET is still possible
            self._check_warehouse()
        with self._explaining_late_grants(statement.text):
            try:
                self._check(statement)
                yield
            except ProgrammingError as error:
                self._explain_hidden_name(statement.text, error)
                raise

    def _macro_bodies(self, text: str) -> Iterator[str]:
        """Yield the definition of each macro that the text may call, at any depth."""
        macros = self._context.namespace.definitions.macros
        mentioned = self._context.plan_cache.mentioned_names(text if macros else "")
        while called := [each for each in macros if fold_case(each.name) in mentioned.calls]:
            macros = [each for each in macros if each not in called]
            for macro in called:
                mentioned.add(macro.sql)
                yield macro.sql

    def check_write(self, name: Name, mode: str) -> None:
        """Check a write of rows from outside SQL, which creates the table if it is missing."""
        self._check_warehouse()
        if self._find(name):
            self.require_on(name, *_WRITE_MODES[mode])
        else:
            self._check_create(name, or_replace=False)

    def check_alter(self, relation: Relation) -> None:
        """Check a write that adds columns, which takes the same right as ALTER TABLE."""
        self._require_owner(relation)

    def require_on(self, name: Name | None, *privileges: Privilege) -> None:
        """Require the privileges on a relation. A missing one is left for the handler to report."""
        if relation := name and self._find(name):
            for privilege in privileges:
                require(self._privileges, privilege, relation, self._all_definitions)

    def _check(self, statement: st.Statement) -> None:
        """Apply the rule for the statement's kind."""
        match statement:
            case _ if isinstance(statement, _FOR_ANYONE) or self._is_temporary(statement):
                pass
            case _ if isinstance(statement, _FOR_READERS):
                self.require_on(statement.table, _SELECT)
            case st.Alter():
                self._check_alter_statement(statement)
            case _ if isinstance(statement, _FOR_CREATORS) and statement.table:
                self._require_owner(self._find(statement.table))
            case _ if isinstance(statement, (*_FOR_CREATORS, *_FOR_ADMINS)):
                require_admin(self._privileges)
            case st.Insert():
                self.require_on(statement.table, *_privileges_for_insert(statement))
            case st.Modify():
                verbs = {each.verb for each in parse_modification(statement.text).actions}
                self.require_on(
                    statement.table, *(each for each in Privilege if each in verbs), _SELECT
                )
            case st.Truncate():
                self.require_on(statement.table, _DELETE)
            case st.CreateTable():
                self._check_create(statement.name, statement.or_replace)
                self._require_parents(statement.name, statement.options.constraints)
            case st.CreateMaterializedView():
                self._check_create(statement.name, statement.or_replace)
            case CreateObject():
                self._check_create_object(statement)
            case OwnSequence():
                self._require_owner(find_named(self._context.namespace, "SEQUENCE", statement.name))
            case st.Drop() if statement.kind in KINDS:
                found = find_named(self._context.namespace, statement.kind, statement.name)
                self._require_owner(found)
                for each in tables_using(self._all_definitions, found) if found else ():
                    self._require_owner(each)
            case CommentOn():
                self._require_owner(
                    self._find(statement.name) if statement.kind == "TABLE" else None
                )
                target = commented(self._context.namespace, statement)
                self._require_owner(
                    self._all_definitions.table(target.table_id)
                    if isinstance(target, Index)
                    else target
                )
            case st.CreateView():
                self._check_create(statement.name, statement.or_replace)
                schema = self._context.namespace.schema_for_new(statement.name)
                check_new_view(self._context, self._privileges, schema, statement.query)
                self._check_sequences_of_view(View("", schema, "", statement.query))
            case st.CloneTable() | st.CreateTableLike():
                self.require_on(statement.source, _SELECT)
                self._require_sequences_of(self._find(statement.source))
                self._check_create(statement.name, statement.or_replace)
            case st.Undrop():
                self._check_create(statement.table, or_replace=False)
            case st.CreateSchema() if not self._privileges.holds(Privilege.CREATE, WHOLE_ACCOUNT):
                raise refusal(self._privileges, "CREATE on the account")
            case st.CreateSchema():
                pass
            case st.CreateIndex() if not (statement.hive and statement.hive.location):
                self._require_owner(self._find(statement.table))
            case st.ExplainIndex():
                self._check(statement.statement)
            case st.RebuildIndex() | st.SetIndexProperties() | st.Drop(kind="INDEX"):
                self._require_index_owner(statement.name, statement.table)
            case st.ShowIndexProperties():
                self.require_on(statement.table, _SELECT)
            case st.Drop(kind="SCHEMA"):
                self._require_schema_owner(fold_case(statement.name[-1]))
            case st.Drop(kind="TABLE" | "VIEW" | "MATERIALIZED VIEW") | st.RefreshView():
                self._require_owner(self._find(statement.name))
            case st.Set():
                _check_setting(statement.name)
            case ac.PrincipalStatement() if self._is_of_this_account(statement):
                if not (isinstance(statement, ac.SetPassword) and self._is_user(statement.name)):
                    require_admin(self._privileges)
            case ac.ShowGrants(grantee=grantee):
                if grantee and (grantee.kind == "role" or not self._is_user(grantee.name)):
                    require_admin(self._privileges)
            case st.CreateTemporary():
                raise AccessError("A remote user cannot have temporary macros.")
            case _ if isinstance(statement, (*_WITH_FILES, st.CreateIndex)):
                raise AccessError(NO_FILES)
            case _:
                raise AccessError("Only a local connection to the lake can run this statement.")

    def _is_temporary(self, statement: st.Statement) -> bool:
        """Whether the statement changes only a temporary table or view, which anyone may do.

        Other kinds of statement ignore a temporary relation, and act on the lake's of that name.
        """
        match statement:
            case st.Insert() | st.Modify() | st.Truncate() | st.Alter() | st.CreateIndex():
                return self._context.namespace.is_temporary(statement.table)
            case st.Drop(kind="INDEX"):
                return table_of_temp_index(self._context.namespace, statement) is not None
            case st.Drop(kind="TABLE" | "VIEW"):
                return self._context.namespace.is_temporary(statement.name)
            case CommentOn():
                return is_on_temporary(self._context.namespace, statement)
            case st.CreateTemporary(is_macro=False) | st.CreateView(temporary=True):
                return True
        return False

    def _find(self, name: Name) -> Relation | None:
        """Return the relation that the statement will find, or else one hidden from the user."""
        namespace = self._context.namespace
        return namespace.find(name) or replace(namespace, definitions=self._all_definitions).find(
            name
        )

    def _require_owner(self, owned: Relation | SchemaObject | None) -> None:
        if isinstance(owned, Table | View):
            owned = granted_object(self._all_definitions, owned)
        if owned and not self._privileges.owns(owned):
            raise refusal(self._privileges, f'to be an admin, or to have created "{owned.name}"')

    def _require_parents(self, table: Name, constraints: Iterable[AnyConstraint]) -> None:
        """Require ownership of what foreign keys refer to, since they reveal and pin its rows."""
        for each in constraints:
            if isinstance(each, st.ConstraintSpec) and each.parent:
                found = self._find(table)
                schema = found.schema if found else self._context.namespace.schema_for_new(table)
                self._require_owner(self._find((schema, *each.parent)) or self._find(each.parent))

    def _require_sequences_of(self, source: Relation | None) -> None:
        """Require USAGE on the sequences from which a copy of the table would draw."""
        columns = source.columns if isinstance(source, Table) else ()
        self._require_sequences_in(" ".join(each.default or "" for each in columns))

    def _check_sequences_of_view(self, view: View) -> None:
        """Refuse a view through which a reader would use a sequence that its creator may not."""
        state, definitions = self._context.planner_state, self._all_definitions
        sql = state.new_plan_cache(Namespace(definitions)).expander.view(view).sql
        self._require_sequences_in(sql)
        if scan_names(sql).calls & sequence_calls.FUNCTIONS.keys():
            raise AccessError(
                "In a remote user's view, a sequence must exist, and be named plainly."
            )

    def _require_sequences_in(self, expanded: str) -> None:
        definitions = self._all_definitions
        for each in definitions.objects.values():
            if each.id in expanded and not self._privileges.may(Privilege.USAGE, each, definitions):
                raise refusal(self._privileges, f'USAGE on "{each.name}"')

    def _check_create_object(self, statement: CreateObject) -> None:
        """A macro runs with its caller's privileges, so only an admin may define one."""
        if statement.kind in (ObjectKind.MACRO, ObjectKind.TABLE_MACRO):
            require_admin(self._privileges)
        key = (
            statement.kind,
            fold_case(self._require_create_in(statement.name).name),
            fold_case(statement.name[-1]),
        )
        if statement.or_replace:
            self._require_owner(self._all_definitions.objects.get(key))

    def _require_create_in(self, name: Name) -> Schema:
        """Require CREATE on the schema in which the name would be, and return that."""
        schema = self._all_definitions.schemas[
            fold_case(self._context.namespace.schema_for_new(name))
        ]
        if not self._privileges.may_create_in(schema):
            raise refusal(self._privileges, f'CREATE on the schema "{schema.name}"')
        return schema

    def _require_index_owner(self, name: Name, table: Name | None) -> None:
        namespace = self._context.namespace
        if table:
            self._require_owner(self._find(table))
        else:
            self._require_owner(find_aggregate(namespace, name, None))
            for owner, _ in indexes_named(namespace, name, None)[0]:
                self._require_owner(owner)

    def _check_create(self, name: Name, or_replace: bool) -> None:
        """Require CREATE on the schema, and ownership of whatever is replaced."""
        key = fold_case((schema := self._require_create_in(name)).name)
        if or_replace:
            self._require_owner(self._all_definitions.relations.get((key, fold_case(name[-1]))))
        check_new_name(self._context, self._privileges, schema.name, name[-1])

    def _check_alter_statement(self, statement: st.Alter) -> None:
        self._require_owner(relation := self._find(statement.table))
        match al.parse_alteration(statement.text, statement.rest_at):
            case al.Rename(name) if relation:
                check_new_name(self._context, self._privileges, relation.schema, name)
            case al.Swap(other):
                self._require_owner(self._find(other))
            case al.AddConstraint(constraint):
                self._require_parents(statement.table, [constraint])
            case al.AddColumns(constraints=constraints):
                self._require_parents(statement.table, constraints)

    def _require_schema_owner(self, name: str) -> None:
        """Require ownership of the schema, and of all that it holds."""
        if (schema := self._all_definitions.schemas.get(name)) and not self._privileges.owns(
            schema
        ):
            raise refusal(self._privileges, f'to be an admin, or to have created "{schema.name}"')
        for (_, its, _), each in self._all_definitions.objects.items():
            self._require_owner(each if its == name else None)
        inside = (each for (its, _), each in self._all_definitions.relations.items() if its == name)
        if not all(
            self._privileges.owns(granted_object(self._all_definitions, each))
            for each in inside
            if not (isinstance(each, View) and each.is_advised)
        ):
            raise refusal(self._privileges, f'to be an admin, or to have created all in "{name}"')

    def _check_warehouse(self) -> None:
        if (
            name := self._context.connection_state.warehouse_executor.name
        ) and not self._privileges.is_admin:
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
        """Add a hint to a refusal if SELECT was granted after the transaction began."""
        try:
            yield
        except AccessError as error:
            names, version = scan_names(text).names, self._context.snapshot.version
            named = (
                each for (_, name), each in self._all_definitions.relations.items() if name in names
            )
            if any(
                (self._latest_privileges.first_readable_version(t, self._all_definitions) or 0)
                > version
                for t in named
            ):
                hint = "SELECT was granted after this transaction began. Begin another."
                raise AccessError(f"{error} {hint}") from None
            raise

    def _explain_hidden_name(self, text: str, error: ProgrammingError) -> None:
        """Turn "does not exist" into a refusal, if the name exists but is hidden from the user."""
        visible = self._context.namespace.definitions
        if missing := missing_name(error):
            hidden = {
                name
                for _, name in self._all_definitions.relations.keys() - visible.relations.keys()
            }
            hidden |= self._all_definitions.schemas.keys() - visible.schemas.keys()
            for name in sorted(hidden & scan_names(text).names & {missing, *missing.split(".")}):
                raise refusal(self._privileges, f'a privilege on "{name}"') from None


def _privileges_for_insert(insert: st.Insert) -> Iterator[Privilege]:
    yield _INSERT
    verb = insert.on_conflict and insert.on_conflict.verb
    if verb in ("REPLACE", "UPDATE"):
        yield _UPDATE
    if verb == "UPDATE" or insert.returning is not None:
        yield _SELECT
    if insert.destination and insert.destination.overwrites:
        yield _DELETE


def _check_setting(name: str) -> None:
    if not (
        name in settings.SKIPSTONE_SETTINGS
        or name in REMOTE_USER_SETTINGS
        or name.startswith(hive.SETTINGS)
    ):
        allowed = ", ".join(sorted([*settings.SKIPSTONE_SETTINGS, *REMOTE_USER_SETTINGS]))
        raise AccessError(f'A remote user cannot set "{name}", but only {allowed}.')

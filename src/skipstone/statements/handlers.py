"""The table of handlers: which function runs each kind of statement.

Importing this module imports every handler, so `dispatch` does that only for a statement that is
not a query. Queries have no entry, and nor have BEGIN, COMMIT, ROLLBACK and USE ACCOUNT, which
`run_session_control` runs.

A new kind of statement needs more than an entry here. "Add a statement" in
docs/internals/contributing.md lists all the places.
"""

from collections.abc import Callable

from skipstone.sql import ast_statements as st
from skipstone.sql.parser import accounts as ac
from skipstone.sql.parser import session
from skipstone.sql.parser.schema_objects import CommentOn, CreateObject, OwnSequence
from skipstone.statements import prepared, queries
from skipstone.statements.admin import (
    attach,
    compaction,
    encryption_keys,
    publishing,
    settings,
    storage,
    time_travel,
    usage,
    warehouses,
)
from skipstone.statements.auth import accounts, grants
from skipstone.statements.context.transaction_context import Handler
from skipstone.statements.context.transaction_scope import TransactionScope
from skipstone.statements.ddl import (
    alter,
    comments,
    create_table,
    drop,
    external,
    matviews,
    partitions,
    schema_objects,
    schemas,
    show_definitions,
    temp_objects,
    views,
)
from skipstone.statements.ddl.indexes import commands, show
from skipstone.statements.dml import (
    copy_from,
    copy_to,
    hive_inserts,
    insert,
    update_delete_merge,
    write_data,
)
from skipstone.statements.results import StatementResult
from skipstone.statements.tuning import advise, self_tuning
from skipstone.statements.validation import with_checked_alteration, with_checked_name

HANDLERS: dict[type[st.Statement], Handler] = {
    ac.ChangeGrants: grants.change_grants,
    ac.CreateAccount: accounts.create_account,
    ac.CreatePrincipal: accounts.create_principal,
    ac.DropAccount: accounts.drop_account,
    ac.DropPrincipal: accounts.drop_principal,
    ac.SetPassword: accounts.set_password,
    ac.ShowAccounts: accounts.show_accounts,
    ac.ShowGrants: grants.show_grants,
    ac.ShowPrincipals: accounts.show_principals,
    CommentOn: comments.comment_on,
    CreateObject: with_checked_name(schema_objects.create),
    OwnSequence: schema_objects.own_sequence,
    session.Attach: attach.attach,
    session.Deallocate: prepared.deallocate,
    session.Detach: attach.detach,
    session.Prepare: prepared.prepare,
    st.Advise: advise.advise,
    st.Alter: with_checked_alteration(alter.alter),
    st.AlterLake: self_tuning.alter_lake,
    st.AlterWarehouse: warehouses.alter,
    st.Analyze: show_definitions.analyze,
    st.CacheTable: storage.cache_table,
    st.Checkpoint: compaction.checkpoint,
    st.CloneTable: with_checked_name(time_travel.clone),
    st.CopyFrom: copy_from.copy_from,
    st.CopyTo: copy_to.copy_to,
    st.CreateExternalTable: with_checked_name(external.create),
    st.CreateIndex: with_checked_name(commands.create_index),
    st.CreateMaterializedView: with_checked_name(matviews.create),
    st.CreateTemporary: temp_objects.create_temporary,
    st.CreateSchema: with_checked_name(schemas.create_schema),
    st.CreateTable: with_checked_name(create_table.create_table),
    st.CreateTableLike: with_checked_name(create_table.create_table_like),
    st.CreateView: with_checked_name(views.create_view),
    st.CreateWarehouse: warehouses.create,
    st.Drop: drop.drop,
    st.DropWarehouse: warehouses.drop,
    st.Explain: queries.explain,
    st.ExplainIndex: show.explain,
    st.Insert: insert.insert,
    st.InsertDirectory: hive_inserts.insert_directory,
    st.LoadData: write_data.load_data,
    st.Modify: update_delete_merge.modify,
    st.Optimize: compaction.optimize,
    st.Publish: publishing.publish,
    st.RebuildIndex: commands.rebuild_index,
    st.RefreshTable: external.refresh,
    st.RefreshView: matviews.refresh,
    st.Rekey: encryption_keys.run_rekey,
    st.Restore: time_travel.restore,
    st.RotateKeys: encryption_keys.rotate,
    st.RotateRoot: encryption_keys.rotate_root,
    st.Set: settings.set_option,
    st.SetIndexProperties: commands.set_properties,
    st.SetVariable: temp_objects.set_variable,
    st.ShowCreate: show_definitions.show_create,
    st.ShowDatabases: schemas.show_databases,
    st.ShowFiles: compaction.show_files,
    st.ShowHistory: time_travel.show_history,
    st.ShowIndexProperties: show.show_properties,
    st.ShowIndexes: show.show_indexes,
    st.ShowKeys: encryption_keys.show,
    st.ShowLayouts: compaction.show_layouts,
    st.ShowMaterializedViews: matviews.show,
    st.ShowPartitions: partitions.show_partitions,
    st.ShowPublications: publishing.show,
    st.ShowQueries: advise.show_queries,
    st.ShowTableDetails: show_definitions.show_details,
    st.ShowTableProperties: show_definitions.show_properties,
    st.ShowTuning: self_tuning.show_tuning,
    st.ShowUsage: usage.show_usage,
    st.ShowStorage: storage.show_storage,
    st.ShowCaches: storage.show_caches,
    st.ShowWarehouses: warehouses.show,
    st.Truncate: drop.truncate,
    st.Undrop: time_travel.undrop,
    st.Unpublish: publishing.unpublish,
    st.Vacuum: time_travel.run_vacuum,
}

COMPOUND_HANDLERS: dict[type[st.Statement], Callable[..., StatementResult]] = {
    session.Execute: prepared.execute,
    st.MultiInsert: hive_inserts.multi_insert,
}
"""The handlers of statements that run others. Each is first given the `Handler` that runs those."""


def run_session_control(scope: TransactionScope, statement: st.Statement) -> None:
    """Run USE ACCOUNT or a statement of transaction control, which acts on the session itself."""
    match statement:
        case ac.UseAccount():
            scope.session.use_account(statement.name)
        case st.Begin():
            scope.begin(bool(statement.read_only))
        case st.EndTransaction():
            scope.end(statement.commits)
        case st.Savepoint():
            scope.use_savepoint(statement.verb, statement.name)

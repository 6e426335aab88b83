"""The module that runs each kind of statement."""

from skipstone.sql import accounts as ac
from skipstone.sql import statements as st
from skipstone.statements import (
    accounts,
    advice,
    alters,
    copy_to,
    drops,
    external,
    file_loads,
    grants,
    history,
    index_reports,
    indexes,
    inserts,
    keys,
    loading,
    materialized,
    modifications,
    partitions,
    private,
    publishing,
    queries,
    schemas,
    settings,
    storage,
    tables,
    usage,
    views,
    warehouses,
)
from skipstone.statements.seat import Seat
from skipstone.statements.session import Runner
from skipstone.statements.transactions import Context
from skipstone.statements.validity import with_checked_alteration, with_checked_name

RUNNERS: dict[type[st.Statement], Runner] = {
    ac.ChangeGrants: grants.change_grants,
    ac.CreateAccount: accounts.create_account,
    ac.CreatePrincipal: accounts.create_principal,
    ac.DropAccount: accounts.drop_account,
    ac.DropPrincipal: accounts.drop_principal,
    ac.SetPassword: accounts.set_password,
    ac.ShowAccounts: accounts.show_accounts,
    ac.ShowGrants: grants.show_grants,
    ac.ShowPrincipals: accounts.show_principals,
    st.Advise: advice.advise,
    st.Alter: with_checked_alteration(alters.alter),
    st.AlterWarehouse: warehouses.alter,
    st.Checkpoint: storage.checkpoint,
    st.CloneTable: with_checked_name(history.clone),
    st.CopyFrom: file_loads.copy_from,
    st.CopyTo: copy_to.copy_to,
    st.CreateExternalTable: with_checked_name(external.create),
    st.CreateIndex: with_checked_name(indexes.create_index),
    st.CreateMaterializedView: with_checked_name(materialized.create),
    st.CreatePrivate: private.create_private,
    st.CreateSchema: with_checked_name(schemas.create_schema),
    st.CreateTable: with_checked_name(tables.create_table),
    st.CreateView: with_checked_name(views.create_view),
    st.CreateWarehouse: warehouses.create,
    st.Drop: drops.drop,
    st.DropWarehouse: warehouses.drop,
    st.Explain: queries.explain,
    st.ExplainIndex: index_reports.explain,
    st.Insert: inserts.insert,
    st.LoadData: loading.load_data,
    st.Modify: modifications.modify,
    st.Optimize: storage.optimize,
    st.Publish: publishing.publish,
    st.RebuildIndex: indexes.rebuild_index,
    st.RefreshTable: external.refresh,
    st.RefreshView: materialized.refresh,
    st.Rekey: keys.run_rekey,
    st.Restore: history.restore,
    st.RotateKeys: keys.rotate,
    st.RotateRoot: keys.rotate_root,
    st.Set: settings.set_option,
    st.SetIndexProperties: indexes.set_properties,
    st.SetVariable: private.set_variable,
    st.ShowDatabases: schemas.show_databases,
    st.ShowFiles: storage.show_files,
    st.ShowHistory: history.show_history,
    st.ShowIndexProperties: index_reports.show_properties,
    st.ShowIndexes: index_reports.show_indexes,
    st.ShowKeys: keys.show,
    st.ShowLayouts: storage.show_layouts,
    st.ShowMaterializedViews: materialized.show,
    st.ShowPartitions: partitions.show_partitions,
    st.ShowPublications: publishing.show,
    st.ShowQueries: advice.show_queries,
    st.ShowUsage: usage.show_usage,
    st.ShowWarehouses: warehouses.show,
    st.Truncate: drops.truncate,
    st.Undrop: history.undrop,
    st.Unpublish: publishing.unpublish,
    st.Vacuum: history.run_vacuum,
}


def steer(seat: Seat, context: Context, statement: st.Statement) -> None:
    match statement:
        case ac.UseAccount():
            seat.use_account(statement.name)
        case st.Begin():
            context.begin(seat.workspace, statement.read_only)
        case st.End():
            context.end(statement.commits)

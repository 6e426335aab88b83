"""The object that dbt's macros know as `adapter`."""

from collections.abc import Mapping
from typing import Any, ClassVar

import agate
from dbt.adapters.base import BaseRelation, ConstraintSupport, available
from dbt.adapters.sql import SQLAdapter
from dbt_common.contracts.constraints import ConstraintType
from dbt_common.contracts.metadata import CatalogTable, ColumnMetadata, TableMetadata

from dbt.adapters.skipstone import contracts, model_config
from dbt.adapters.skipstone.column import SkipstoneColumn
from dbt.adapters.skipstone.connections import SkipstoneConnectionManager
from dbt.adapters.skipstone.relation import SkipstoneRelation
from dbt.adapters.skipstone.seeds import read_seed
from skipstone.sql.ast_statements import CreateIndex
from skipstone.sql.parser.script import parse_script
from skipstone.sql.quoting import identifier, literal


class SkipstoneAdapter(SQLAdapter):
    """dbt's adapter for Skipstone. Macros can call the methods that are `available`."""

    ConnectionManager = SkipstoneConnectionManager
    Relation = SkipstoneRelation
    Column = SkipstoneColumn
    CONSTRAINT_SUPPORT: ClassVar = dict.fromkeys(ConstraintType, ConstraintSupport.ENFORCED) | {
        ConstraintType.foreign_key: ConstraintSupport.NOT_ENFORCED
    }

    connections: SkipstoneConnectionManager

    @classmethod
    def date_function(cls) -> str:
        return "now()"

    def valid_incremental_strategies(self) -> list[str]:
        return ["append", "merge", "delete+insert", "microbatch"]

    def debug_query(self) -> None:
        self.execute("SELECT 1")

    def get_catalog_for_single_relation(self, relation: BaseRelation) -> CatalogTable | None:
        schemas = {"information_schema": None, "schemas": [relation.schema]}
        listed = self.execute_macro("get_catalog", kwargs=schemas)
        rows = [row for row in listed if row["table_name"].lower() == relation.identifier.lower()]
        if not rows:
            return None
        fields = ("type", "schema", "name", "database", "comment")
        table = TableMetadata(**{name: rows[0][f"table_{name}"] for name in fields})
        columns = [
            ColumnMetadata(row["column_type"], at, row["column_name"], row["column_comment"])
            for at, row in enumerate(rows, 1)
        ]
        return CatalogTable(table, {each.name: each for each in columns}, stats={})

    @available
    def literal(self, text: str) -> str:
        """Return the text as a string literal."""
        return literal(str(text))

    @available
    def run_after_commit(self, sql: str) -> None:
        """Run a statement that cannot be part of a transaction, as soon as none is open."""
        if self.connections.get_thread_connection().transaction_open:
            self.connections.handle.after_commit.append(sql)
        else:
            self.execute(sql)

    @available
    def table_clauses(self, model: Mapping[str, Any], has_contract: bool) -> str:
        key = contracts.primary_key(model) if has_contract else []
        return model_config.table_clauses(model.get("config", {}), key)

    @available
    def cluster_clause(self, model: Mapping[str, Any]) -> str:
        return model_config.cluster_clause(model["config"])

    @available
    def constraint_changes(self, model: Mapping[str, Any]) -> list[str]:
        return contracts.constraint_changes(model)

    @available
    def drop_stale_indexes(self, relation: BaseRelation, entries: object) -> None:
        """Drop the indexes that have left the config. Those made by hand stay."""
        wanted = model_config.indexes(entries)
        for name in self._index_names(relation):
            if model_config.is_from_config(name) and name not in wanted:
                self.execute(f"DROP INDEX {identifier(name)} ON {relation}", auto_begin=True)

    @available
    def create_missing_indexes(self, relation: BaseRelation, entries: object) -> None:
        if wanted := model_config.indexes(entries):
            present = self._index_names(relation)
            for index in wanted.values():
                if index.name not in present:
                    self.execute(index.create_sql(str(relation)))

    @available
    def unique_indexes(self, relation: BaseRelation) -> dict[str, str]:
        """Return the statement for each of a table's unique indexes, by the index's name."""
        _, shown = self.execute(f"SHOW CREATE TABLE {relation}", fetch=True)
        indexes = (each for each in parse_script(shown[0][0]) if isinstance(each, CreateIndex))
        return {each.name[-1]: each.text for each in indexes if each.is_unique}

    @available
    def restore_unique_indexes(self, relation: BaseRelation, statements: Mapping[str, str]) -> None:
        """Make indexes unique again, which CREATE OR REPLACE TABLE has kept as ordinary ones."""
        for name in self._index_names(relation) if statements else []:
            if name in statements:
                self.execute(statements[name])

    @available
    def load_seed(
        self, relation: BaseRelation, model: Mapping[str, Any], table: agate.Table
    ) -> str:
        """Replace a table with a seed's rows, and return the statement that defined it."""
        types, rows = read_seed(table, model["config"])
        sql = model_config.create_table_sql(str(relation), types, model["config"])
        self.execute(sql, auto_begin=True)
        with self.connections.exception_handler(sql):
            name = identifier(relation.schema, relation.identifier)
            self.connections.handle.db.write(name, rows, mode="overwrite")
        return sql

    def _index_names(self, relation: BaseRelation) -> list[str]:
        _, shown = self.execute(f"SHOW INDEXES ON {relation}", fetch=True)
        return [row["idx_name"] for row in shown]

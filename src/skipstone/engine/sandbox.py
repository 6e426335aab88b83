"""The settings that restrict the DuckDB of a *remote user*, one who has logged in to a server.

Whatever SQL reaches it, a sandboxed DuckDB can open only the data files of that user's account. It
has to be able to read any of those, even of tables that the user may not read, since the planner
may choose them. So statements/auth/function_allowlist.py keeps the user's own SQL from calling a
function that reads files.
"""

from collections.abc import Sequence

from skipstone.sql.quoting import exact_path, literal_list

REMOTE_USER_SETTINGS = ("schema", "search_path", "timezone")
"""The settings of DuckDB's that a remote user may change."""
FILE_CACHE = "enable_external_file_cache"
FOOTER_CACHE = "parquet_metadata_cache"
INVALIDATION_POLICY = "current_transaction_invalidation_policy"
NO_FILES = "A remote user cannot use the server's files. Send yours with load() or write()."

SHADOWED_FUNCTIONS = (
    "parquet_scan",
    "read_csv_auto",
    "read_json_auto",
    "read_duckdb",
    "query_table",
)
"""The table functions that DuckDB calls when a path, or a computed name, stands for a table."""

PREAMBLE = "; ".join(f"CREATE TEMP MACRO {name}() AS TABLE SELECT 1" for name in SHADOWED_FUNCTIONS)
"""SQL for each new cursor. It shadows those functions with macros that no call can match."""


def statements(paths: Sequence[str]) -> list[str]:
    """Return the SQL that restricts DuckDB to these folders and files, and locks its settings."""
    allowed = literal_list({*paths, *map(exact_path, paths)})
    settings = [*REMOTE_USER_SETTINGS, FILE_CACHE, FOOTER_CACHE, INVALIDATION_POLICY]
    return [
        f"SET allowed_directories = {allowed}",
        f"SET allowed_paths = {allowed}",
        f"SET allowed_configs = {literal_list(settings)}",
        "SET enable_external_access = false",
        "SET lock_configuration = true",
    ]

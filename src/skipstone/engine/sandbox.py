"""What keeps a remote user's DuckDB in, whatever SQL reaches it.

It can open only its own account's data files. There it must read what the planner has chosen, so
statements/auth/function_allowlist.py keeps the user's own text from calling a reader.
"""

from collections.abc import Sequence

from skipstone.sql.quoting import exact_path, literal_list

OWN_SETTINGS = ("schema", "search_path", "timezone")
FILE_CACHE = "enable_external_file_cache"
FOOTER_CACHE = "parquet_metadata_cache"
NO_FILES = "A remote user cannot use the server's files. Send yours with load() or write()."

HIDDEN = ("parquet_scan", "read_csv_auto", "read_json_auto", "read_duckdb", "query_table")
"""DuckDB calls these for a path, or a computed name, in the place of a table."""

PREAMBLE = "; ".join(f"CREATE TEMP MACRO {name}() AS TABLE SELECT 1" for name in HIDDEN)
"""For each cursor. No call fits these macros."""


def statements(paths: Sequence[str]) -> list[str]:
    """Return the SQL that leaves DuckDB only these paths, each of a folder or of one file."""
    allowed = literal_list({*paths, *map(exact_path, paths)})
    return [
        f"SET allowed_directories = {allowed}",
        f"SET allowed_paths = {allowed}",
        f"SET allowed_configs = {literal_list([*OWN_SETTINGS, FILE_CACHE, FOOTER_CACHE])}",
        "SET enable_external_access = false",
        "SET lock_configuration = true",
    ]

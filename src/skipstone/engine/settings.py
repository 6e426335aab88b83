"""Sorts DuckDB's settings into those that a user may change, and those that must stay fixed.

Only those in CHANGEABLE and ADVISORY, and within limits LOG_SINKS, can be given another value. So a
setting that a new DuckDB brings is refused until it is listed here, and is never ignored by
accident.
"""

from skipstone.model.values.expression_settings import ExpressionSettings

ALIASES = {
    "max_memory": "memory_limit",
    "null_order": "default_null_order",
    "streaming_buffer_size": "max_streaming_buffer_size",
    "worker_threads": "threads",
}

ERROR_POLICY = "default_transaction_invalidation_policy"
"""The setting by which a mistake in SQL may leave a transaction usable."""

CHANGEABLE = frozenset({
    *ExpressionSettings._fields, *ALIASES, *ALIASES.values(), ERROR_POLICY,
    # What names mean, and which statements are accepted.
    "catalog_error_max_schemas", "disable_timestamptz_casts", "lambda_syntax",
    "max_expression_depth", "order_by_non_integer_literal", "pivot_limit", "schema", "search_path",
    "show_behavior", "table_function_identifier_conversion",
    # Memory, threads and time.
    "allocator_background_threads", "allocator_bulk_deallocation_flush_threshold",
    "allocator_flush_threshold", "async_threads", "block_allocator_memory", "external_threads",
    "max_execution_time", "max_temp_directory_size", "operator_memory_limit", "pin_threads",
    "scheduler_process_partial", "temp_directory", "temp_file_encryption",
    # How DuckDB plans.
    "approximate_join_order_threshold", "asof_loop_join_threshold", "delim_join_as_cte",
    "disabled_optimizers", "dynamic_or_filter_threshold", "enable_optimizer",
    "late_materialization_max_rows", "merge_join_threshold", "nested_loop_join_threshold",
    "ordered_aggregate_threshold", "perfect_ht_threshold", "pivot_filter_threshold",
    "prefer_range_joins",
    # How it uses the indexes of temporary tables.
    "index_scan_max_count", "index_scan_percentage",
    # How it runs a query, and checks itself.
    "debug_asof_iejoin", "debug_disable_optimizer", "debug_enable_caching_operators",
    "debug_eviction_queue_sleep_micro_seconds", "debug_force_external",
    "debug_force_no_cross_product", "debug_local_file_system_delay_ms",
    "debug_verification_projection", "debug_verify_column_bindings", "debug_verify_stats",
    "debug_verify_vector", "debug_window_mode", "enable_caching_operators",
    # Where it finds files.
    "file_search_path", "home_directory",
    # How it reads and writes files.
    "cache_local_files", "disable_parquet_prefetching", "enable_external_file_cache",
    "enable_geoparquet_conversion",
    "external_file_cache_local_max_block_size", "external_file_cache_remote_max_block_size",
    "external_file_cache_remote_min_block_size", "external_file_cache_request_sizing",
    "external_file_cache_spill", "parquet_can_have_nan", "parquet_metadata_cache",
    "parquet_prefetch_column_gap", "parquet_use_page_index", "partitioned_write_flush_threshold",
    "partitioned_write_max_open_files", "read_ahead_depth", "validate_external_file_cache",
    # What it shows.
    "arrow_large_buffer_size", "enable_progress_bar", "enable_progress_bar_print",
    "explain_output", "profiling_renderer_settings", "progress_bar_time", "tracked_metrics",
    # Logs and profiles. They show the SQL that Skipstone runs.
    "disabled_log_types", "enable_logging", "enable_profiling", "enabled_log_types",
    "legacy_metrics_format", "logging_level", "logging_mode", "profiling_coverage",
    "profiling_mode", "warnings_as_errors",
    # These do nothing in DuckDB either.
    "enable_object_cache", "password", "prefetch_all_parquet_files", "user", "username",
})  # fmt: skip

ADVISORY = frozenset(
    {"immediate_transaction_mode", "pandas_analyze_sample", "preserve_insertion_order"}
)
"""Settings that are accepted but not applied, since they only permit DuckDB to be less exact.

A transaction always has its snapshot from BEGIN on, a type from a sample would round the other
values, and an upsert needs the order of its rows.
"""

LOG_SINKS = {"logging_sink", "logging_storage"}
HARMLESS_SINKS = ("memory", "stdout")
"""The values that LOG_SINKS may take, though they are among FIXED."""

_FIXED = {
    "It is for DuckDB's own storage, which does not hold a lake's tables.": (
        "access_mode", "auto_checkpoint_skip_wal_threshold", "checkpoint_on_detach",
        "checkpoint_threshold", "debug_checkpoint_scan_sleep_ms", "default_block_size",
        "disable_database_invalidation", "disabled_compression_methods", "enable_fsst_vectors",
        "enable_optimistic_write", "experimental_metadata_reuse", "force_column_metadata_reuse",
        "force_compression", "fsync_mode", "geometry_minimum_shredding_size",
        "initial_column_segment_size",
        "max_vacuum_tasks", "standard_vector_size", "storage_block_prefetch",
        "storage_compatibility_version", "vacuum_rebuild_indexes",
        "variant_minimum_shredding_size", "wal_autocheckpoint", "wal_autocheckpoint_entries",
        "write_buffer_row_group_count", "write_buffer_row_group_memory_limit",
        "zstd_min_string_length",
    ),
    "A lake has its own catalog and transactions, which would not follow it.": (
        "current_transaction_invalidation_policy", "enable_macro_dependencies",
        "enable_view_dependencies",
    ),
    "Skipping relies on the Gregorian calendar.": ("calendar",),
    "It writes to a file, which could be a lake's own. Use EXPLAIN ANALYZE or SHOW QUERIES.": (
        "log_query_path", *LOG_SINKS, "profile_output", "profiling_output",
    ),
    "Skipstone reaches S3 by itself. Use storage_options.": (
        "allow_persistent_secrets", "allow_unredacted_secrets", "custom_user_agent",
        "default_secret_storage", "enable_http_metadata_cache", "http_client_pool_capacity",
        "http_proxy", "http_proxy_password", "http_proxy_username", "http_retry_quota_throttled",
        "http_retry_throttled_wait_ms", "redact_http_logs", "secret_directory",
    ),
    "Skipstone loads no extension.": (
        "active_grammar_extensions", "allow_community_extensions", "allow_extension_repositories",
        "allow_extensions_metadata_mismatch", "allow_parser_override_extension",
        "allow_unsigned_extensions", "autoinstall_extension_repository",
        "autoinstall_known_extensions", "autoload_known_extensions", "custom_extension_repository",
        "extension_directories", "extension_directory", "extension_repository_directory",
    ),
    "Skipstone relies on its value to parse SQL, and to read its files and your data.": (
        "allowed_configs", "allowed_directories", "allowed_paths", "arrow_lossless_conversion",
        "arrow_output_list_view", "arrow_output_version", "binary_as_string", "current_dialect",
        "dialect_compatibility_mode", "disabled_filesystems", "duckdb_api",
        "enable_external_access", "errors_as_json",
        "lock_configuration", "preserve_identifier_case",
        "produce_arrow_string_view", "python_enable_replacements", "python_scan_all_frames",
    ),
}  # fmt: skip
FIXED = {name: reason for reason, names in _FIXED.items() for name in names}
"""The settings that cannot be changed, each with the reason that the user is told."""

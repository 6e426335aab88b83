"""What the suite may expect of Skipstone, where that differs from its defaults.

Materialized views stay off, as by default, since the suite would index one. So does
`identity_columns_standard`, since an identity's CACHE is not kept.
"""

from sqlalchemy.testing import exclusions
from sqlalchemy.testing.requirements import SuiteRequirements

ALSO_SUPPORTED = """
    array_type autocommit check_constraint_reflection comment_reflection
    comment_reflection_full_unicode computed_columns computed_columns_stored
    computed_columns_virtual create_or_replace_view create_table_as create_temp_table_as
    cross_schema_fk_reflection ctes ctes_with_values date_historic datetime_historic
    datetime_interval datetime_literals datetime_timezone datetime_timezone_historic delete_from
    expression_server_defaults fetch_expression fetch_first fetch_no_order_by
    fetch_offset_with_options foreign_key_constraint_name_reflection has_temp_table identity_columns
    index_ddl_if_exists indexes_check_column_order indexes_with_expressions infinity_floats
    inline_check_constraint_reflection isolation_level json_type legacy_unconditional_json_extract
    nvarchar_types percent_schema_names precision_numerics_many_significant_digits
    precision_numerics_retains_significant_digits reflect_indexes_with_expressions regexp_match
    regexp_replace schema_create_delete server_defaults skip_autocommit_rollback
    supports_bitwise_and supports_bitwise_not supports_bitwise_or supports_bitwise_shift
    supports_bitwise_xor supports_distinct_on table_ddl_if_exists table_value_constructor
    time_timezone timestamp_microseconds tuple_in tuple_in_w_empty unicode_ddl update_from
    uuid_data_type views window_functions window_range window_range_numeric
"""


class Requirements(SuiteRequirements):
    @property
    def temp_table_reflection(self):
        return exclusions.closed("of a temporary table, only the columns are reflected")

    def get_isolation_levels(self, config):
        return {"default": "REPEATABLE READ", "supported": ["REPEATABLE READ", "AUTOCOMMIT"]}


for name in ALSO_SUPPORTED.split():
    assert hasattr(SuiteRequirements, name), name
    setattr(Requirements, name, property(lambda _: exclusions.open()))

"""The DuckDB settings that can change the value of an expression."""

from typing import NamedTuple


class ExpressionSettings(NamedTuple):
    """One connection's values of the settings that can change what an expression gives.

    A stored result, such as a materialized view or an expression key, is valid only under the
    settings that it was computed with.

    Each field has the name of its setting, and DuckDB's text for the value. The defaults are
    DuckDB's. They also apply to a field that a stored record lacks.
    """

    default_collation: str = ""
    default_order: str = "ASC"
    default_null_order: str = "NULLS_LAST"
    integer_division: str = "false"
    ieee_floating_point_ops: str = "true"
    error_on_division_by_zero: str = "true"
    scalar_subquery_error_on_multiple_rows: str = "true"
    old_implicit_casting: str = "false"
    regex_match_operator_semantics: str = "partial"
    legacy_disable_null_type: str = "false"
    json_geometry_format: str = "wkt"
    ignore_unknown_crs: str = "false"
    timezone: str = ""  # must stay last: RefreshState compares all fields before it

    @property
    def binary_text(self) -> bool:
        """Whether text compares by its bytes, with no default collation."""
        return not self.default_collation

    def descends(self, order: str) -> bool:
        """Whether an ORDER BY item is descending. `order` is as in DuckDB's syntax tree."""
        return (self.default_order if order == "ORDER_DEFAULT" else order).startswith("DESC")

    def has_nulls_first(self, null_order: str, descends: bool) -> bool:
        """Whether an ORDER BY item puts NULLs first. `null_order` is as in the syntax tree."""
        if null_order != "ORDER_DEFAULT":
            return "FIRST" in null_order
        on_asc, _, on_desc = self.default_null_order.partition("_ON_ASC_")
        return "FIRST" in (on_desc if descends and on_desc else on_asc)

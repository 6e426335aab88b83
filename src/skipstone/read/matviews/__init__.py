"""Reading materialized views."""

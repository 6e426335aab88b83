"""Materialized views: what one stores, and which queries it can answer.

`storage_plan.py` decides the columns of a view's *backing table*, the hidden table that has its
rows. `matching.py` rewrites a query block (a SELECT that only joins, filters and groups) to read
that table, and `view_sql.py` prints the SQL. Start with those. The other modules answer the
questions that matching asks: whether two expressions are the same, whether one filter implies
another, whether one time bucket lies within another, and how an aggregate rolls up.
"""

"""The planner's forms of an expression, from DuckDB's syntax tree to a predicate.

Start with `expressions.py`.

    duckdb_ast.py     questions about the syntax tree
    parameterize.py   the literals of a query, apart from the rest of its text
    constants.py      constant expressions, and their values in one execution
    expressions.py    the planner's own expression tree
    predicates.py     what a filter demands of a table's columns
"""

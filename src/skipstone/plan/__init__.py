"""The query planner: what a query needs from each table, and which files can hold it.

The planner does not order joins or run anything. It only decides what DuckDB reads, and it skips
data only on proof. The package does no I/O: callers pass in the functions that load a cube's
manifest (its list of files and blocks) or ask DuckDB a question.

A query goes through it in this order:

    analysis/        finds each table reference, with its columns and predicates; cached
    pruning/         binds the predicates to this execution's constants, and skips blocks
    access_path.py   chooses between the table and its copies, by the cost of what is left
    matviews/        answers part of the query from a materialized view, if one matches

`expr/` has the expressions and predicates that all of these share. A *block* is a Parquet row
group. A *query block* is a SELECT that only joins, filters and groups.
"""

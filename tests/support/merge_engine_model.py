"""A model of the merge engines in plain Python, for tests to compare Skipstone with."""

import math


def _skipping_nulls(function):
    return lambda values: (
        function(present) if (present := [v for v in values if v is not None]) else None
    )


FUNCTIONS = {
    "sum": _skipping_nulls(sum),
    "product": _skipping_nulls(math.prod),
    "min": _skipping_nulls(min),
    "max": _skipping_nulls(max),
    "first_value": lambda values: values[0],
    "last_value": lambda values: values[-1],
    "first_non_null_value": _skipping_nulls(lambda values: values[0]),
    "last_non_null_value": _skipping_nulls(lambda values: values[-1]),
    "bool_and": _skipping_nulls(all),
    "bool_or": _skipping_nulls(any),
    "listagg": _skipping_nulls(",".join),
}


def sequence_order(row, sequence):
    """Return a sort key that orders writes by their sequence column, with NULL as the oldest."""
    return (row[sequence] is not None, row[sequence] or 0) if sequence else ()


def merge_writes(writes, engine, sequence=None, functions=None):
    """Return the row that the writes of one primary key merge into.

    A write that lacks a column has no say in it. If all writes lack it, so does the result.

    Args:
        writes: The rows as they were written: dicts, in commit order.
        engine: The name of the merge engine.
        sequence: The name of the sequence column, if the table has one.
        functions: The names of aggregate functions, by column.
    """
    writes = sorted(writes, key=lambda row: sequence_order(row, sequence))
    if engine in ("deduplicate", "first-row"):
        return writes[-1 if engine == "deduplicate" else 0]
    chosen = {sequence: "last_value", **(functions or {})}
    return {
        name: FUNCTIONS[chosen.get(name, "last_non_null_value")](
            [row[name] for row in writes if name in row]
        )
        for name in {name: None for row in writes for name in row}
    }

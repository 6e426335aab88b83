"""Runs the same SQL on Skipstone and on plain DuckDB, whose answer is the right one."""

import duckdb

# The values of `use_indexes`: choose by cost, use no index, and use one wherever possible.
MODES = ("true", "false", "'always'")


def plain_duckdb():
    """Return a new in-memory DuckDB database that can serve as the reference."""
    duck = duckdb.connect(config={"autoinstall_known_extensions": False})
    # On DuckDB's own tables, this optimizer gives a wrong top row once the row that holds a row
    # group's minimum or maximum has been deleted.
    return duck.execute("SET disabled_optimizers = 'row_group_pruner'")


def comparable(rows, ordered, digits):
    """Return rows in a form that compares exactly.

    Args:
        ordered: Whether their order matters.
        digits: The significant digits to which floats are rounded, or None to keep all.
    """
    if digits:
        rows = [[f"{v:.{digits}g}" if isinstance(v, float) else v for v in row] for row in rows]
    # As text, NaN equals itself and the two zeros differ.
    rows = [repr(row) for row in rows]
    return rows if ordered else sorted(rows)


class Twins:
    """A Skipstone connection and a plain DuckDB database that are given the same statements.

    For example:

        twins.run("CREATE TABLE t AS FROM range(9) r(i)")  # on both
        twins.db.sql("CREATE INDEX by_i ON t (i)")  # on Skipstone alone
        twins.check("FROM t WHERE i = 7")

    Attributes:
        db: The Skipstone connection.
        duck: The DuckDB connection.
        float_digits: If set, floats are compared to only this many significant digits.
    """

    def __init__(self, db):
        self.db = db
        self.float_digits = None
        self.duck = plain_duckdb()

    def run(self, sql, params=None):
        """Run a statement on both, and return Skipstone's result."""
        self.duck.execute(sql, params)
        return self.db.sql(sql, params)

    def check(self, sql, params=None, ordered=False, modes=MODES):
        """Assert that a query gives DuckDB's rows, names and types under each `use_indexes` mode.

        Returns Skipstone's results, in the order of `modes`.
        """
        cursor = self.duck.execute(sql, params)
        names = [column[0] for column in cursor.description]
        types = [str(column[1]) for column in cursor.description]
        expected = comparable(cursor.fetchall(), ordered, self.float_digits)
        results = []
        for mode in modes:
            self.db.sql(f"SET use_indexes = {mode}")
            result = self.db.sql(sql, params)
            where = f"with use_indexes = {mode}: {sql} {params or ''}"
            assert comparable(result.fetchall(), ordered, self.float_digits) == expected, where
            assert (result.columns, result.types) == (names, types), where
            results.append(result)
        self.db.sql("RESET use_indexes")
        return results

    def scans(self, sql, params=None, ordered=False):
        """Check the query, and return its scans under the default setting."""
        return self.check(sql, params, ordered)[0].scans

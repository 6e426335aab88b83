"""Runs the same SQL on Skipstone and on plain DuckDB, whose answer is the right one."""

import duckdb

MODES = ("true", "false", "'always'")


def plain_duckdb():
    duck = duckdb.connect(config={"autoinstall_known_extensions": False})
    # On its own tables, this one gives a wrong top row where a bound's row has been deleted.
    return duck.execute("SET disabled_optimizers = 'row_group_pruner'")


def comparable(rows, ordered, digits):
    if digits:
        rows = [[f"{v:.{digits}g}" if isinstance(v, float) else v for v in row] for row in rows]
    # As text, NaN equals itself and the two zeros differ.
    rows = [repr(row) for row in rows]
    return rows if ordered else sorted(rows)


class Twins:
    def __init__(self, db):
        self.db = db
        self.float_digits = None
        self.duck = plain_duckdb()

    def run(self, sql, params=None):
        self.duck.execute(sql, params)
        return self.db.sql(sql, params)

    def check(self, sql, params=None, ordered=False, modes=MODES):
        """Rows, names and types agree in each mode. Returns the results, in the order of modes."""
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
        """Checks the query, and gives its scans under the default setting."""
        return self.check(sql, params, ordered)[0].scans

"""The rows of the `many_files` fixture, for tests of pruning.

The columns rise with `id` unless their names say otherwise, so each file has a narrow range of
them. The `mixed` columns are scattered, so min/max statistics are of little use on them.
"""

ROWS = """
    SELECT
        i AS id,
        100000 - i AS falling,
        CAST(i / 100 AS DECIMAL(12,2)) AS price,
        CAST(i AS DECIMAL(30,2)) AS wide,
        i / 7 AS ratio,
        DATE '1950-01-01' + CAST(i // 3 AS INTEGER) AS day,
        TIMESTAMP '2024-01-01' + INTERVAL (i * 10) MINUTE AS ts,
        TIMESTAMPTZ '2024-01-01 00:00:00+00' + INTERVAL (i) MINUTE AS tz,
        printf('k%06d', i) AS code,
        CASE WHEN i % 10 > 0 THEN i END AS holes,
        {'n': i, 'inner': {'Name': printf('n%06d', i)}} AS s,
        {'n': i, 'text': printf('v%06d', i)}::VARIANT AS v,
        printf('{"n": %d, "user": {"tag": "t%06d"}}', i, i)::JSON::VARIANT AS from_json,
        CAST(i * 7919 % 100000 AS INTEGER) AS mixed,
        md5(CAST(i AS VARCHAR)) AS mixed_text,
        'User' || mixed || '@Example.org' AS mixed_email,
        printf('{"user": {"id": %d}}', mixed)::JSON AS mixed_json
    FROM range(100000) r(i)
"""


def files_read(twins, sql, params=None, ordered=False, table="t"):
    """Check the query against DuckDB, and return how many files its first scan of `table` read."""
    results = twins.check(sql, params, ordered, modes=("true", "'always'"))
    return next(scan.files_read for scan in results[0].scans if scan.table == table)

"""Helpers for tests that edit a dbt project, and run it."""

from dbt.tests.util import run_dbt, write_file


def write_model(project, name, query, **config):
    settings = ", ".join(f"{key}={value!r}" for key, value in config.items())
    text = f"{{{{ config({settings}) }}}}\n{query}" if config else query
    write_file(text, project.project_root, "models", f"{name}.sql")


def build(name, *flags):
    """Build the selected nodes, which must succeed, and return their results."""
    return run_dbt(["build", "--select", name, *flags])


def failure(name, *flags):
    """Build one node, which must fail, and return the message."""
    [result] = run_dbt(["build", "--select", name, *flags], expect_pass=False)
    return result.message


def rows(db, table):
    return db.sql(f"FROM {table} ORDER BY ALL").fetchall()


def definition(db, table):
    return db.sql(f"SHOW CREATE TABLE {table}").fetchone()[0]


def indexes(db, table):
    """Return the kind and the keys of each index."""
    return db.sql(
        f"SELECT idx_type, col_names FROM (SHOW INDEXES ON {table}) ORDER BY ALL"
    ).fetchall()


def grants(db, table):
    query = "SELECT grantee, privilege FROM (SHOW GRANTS) WHERE object LIKE ? ORDER BY ALL"
    return [row for row in db.sql(query, [f"%.{table}"]).fetchall() if row[1] != "OWNER"]

"""Seeds keep the values that their files have."""

from dbt.tests.util import write_file
from projects import build, failure, rows

# For each column: its text in the file, its type, and its value as text.
COLUMNS = {
    "small": ("-7", "INTEGER", "-7"),
    "big": ("9007199254740993", "BIGINT", "9007199254740993"),
    "huge": ("1" * 30, "HUGEINT", "1" * 30),
    "vast": ("1" * 50, "VARCHAR", "1" * 50),
    "power": ("1e+3", "INTEGER", "1000"),
    "code": ("12E3", "VARCHAR", "12E3"),
    "ratio": ("0.1", "DOUBLE", "0.1"),
    "exact": ("1234567890123456.789", "DECIMAL(38,3)", "1234567890123456.789"),
    "zip": ("00501", "VARCHAR", "00501"),
    "price": ("$5", "VARCHAR", "$5"),
    "select": ('"it\'s ""?"", %s\n{{ x }} \\ é"', "VARCHAR", 'it\'s "?", %s\n{{ x }} \\ é'),
    "flag": ("TRUE", "BOOLEAN", "true"),
    "day": ("2024-05-01", "DATE", "2024-05-01"),
    "local": ("2024-05-01T08:00:00.123456", "TIMESTAMP", "2024-05-01 08:00:00.123456"),
    "fine": ("2024-05-01T08:00:00.123456789", "VARCHAR", "2024-05-01T08:00:00.123456789"),
    "zoned": ("2024-05-01T08:00:00+02:00", "TIMESTAMP WITH TIME ZONE", "2024-05-01 06:00:00+00"),
    "absent": ("", "INTEGER", None),
}


def write_seed(project, name, text):
    write_file(text, project.project_root, "seeds", name)


class TestSeeds:
    def test_each_type_holds_its_values(self, project, db):
        texts, types, values = zip(*COLUMNS.values(), strict=True)
        write_seed(project, "all_types.csv", f"{','.join(COLUMNS)}\n{','.join(texts)}\n")
        build("all_types")
        db.sql("SET TimeZone = 'UTC'")
        assert db.sql("SELECT typeof(COLUMNS(*)) FROM all_types").fetchall() == [types]
        assert db.sql("SELECT COLUMNS(*)::VARCHAR FROM all_types").fetchall() == [values]

    def test_the_types_follow_the_file(self, project, db):
        for text, expected in [("", []), ("1\n", [(1,)]), ("1.5\n", [(1.5,)])]:
            write_seed(project, "growing.csv", f"n\n{text}")
            build("growing")
            assert rows(db, "growing") == expected

    def test_a_value_that_does_not_fit_a_given_type_is_refused(self, project, db):
        config = "{column_types: {n: smallint}, delimiter: ';', primary_key: n}"
        write_seed(project, "typed.yml", f"seeds: [{{name: typed, config: {config}}}]")
        write_seed(project, "typed.csv", "n;note\n007;a,b\n")
        build("typed")
        write_seed(project, "typed.csv", "n;note\n1.5;c\n")
        assert "1.5" in failure("typed")
        assert rows(db, "typed") == [(7, "a,b")]

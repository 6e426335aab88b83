"""A workbook's cells keep their values, on the way in and on the way out."""

import datetime as dt
import sys
import zipfile
from contextlib import closing

import pytest
import xlsxwriter
from click.testing import CliRunner
from server_process import Account
from test_exports import NESTED, VALUES, check_back, make_tables

import skipstone
from skipstone.cli.load import load

FORMATS = {
    dt.date: "dd/mm/yyyy",
    dt.datetime: "yyyy-mm-dd hh:mm:ss",
    dt.time: "hh:mm",
    dt.timedelta: "[h]:mm:ss",
}


@pytest.fixture
def book(tmp_path):
    def book(rows=None, *, hidden=(), date_1904=False, **sheets):
        with xlsxwriter.Workbook(tmp_path / "book.xlsx", {"date_1904": date_1904}) as made:
            for name, table in (sheets or {"Sheet1": rows}).items():
                sheet = made.add_worksheet(name)
                if name in hidden:
                    sheet.hide()
                for at, row in enumerate(table):
                    for column, cell in enumerate(row):
                        form = made.add_format({"num_format": FORMATS.get(type(cell), "General")})
                        sheet.write(at, column, cell, form)
        return tmp_path / "book.xlsx"

    return book


@pytest.fixture
def with_xml(book):
    """A function that makes a workbook with the columns a and b, and these rows of raw XML."""

    def with_xml(rows):
        with zipfile.ZipFile(path := book([["a", "b"]])) as old:
            parts = {name: old.read(name).decode() for name in old.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
            for name, text in parts.items():
                new.writestr(name, text.replace("</sheetData>", f"{rows}</sheetData>"))
        return path

    return with_xml


@pytest.mark.parametrize("date_1904", [False, True])
@pytest.mark.thorough
def test_cells_keep_their_values(db, book, date_1904):
    day, moment = dt.date(2024, 1, 31), dt.datetime(2024, 1, 31, 21, 15, 1, 500_000)
    rows = [
        ("007", "12", 3, 0.1, True, day, moment, dt.time(21, 15), dt.timedelta(hours=30), "true"),
        (' a,"b"\n', "1.5", None, 2.0, False, None, dt.datetime(2024, 2, 1), None, None, "false"),
    ]
    path = book([[], [None, *"abcdefghij"], *([None, *r] for r in rows)], date_1904=date_1904)
    assert db.sql(f"FROM '{path}'").types[:4] == ["VARCHAR", "VARCHAR", "BIGINT", "DOUBLE"]
    db.load("t", path)
    db.sql("COPY t FROM ?", [path])
    assert db.sql("FROM t").fetchall() == rows * 2


def test_titles_bad_rows_and_rejects(db, book, tmp_path):
    path = book([["Sales"], [], ["Order ID", "note"], [1, "two\nlines"], [], [2.5, "x"], [3, "y"]])
    db.sql("CREATE TABLE t (order_id INT, note TEXT)")
    with pytest.raises(skipstone.DataError, match=r"book\.xlsx\", line 6: .*'2\.5'"):
        db.load("t", path)
    db.load("t", path, rejects=tmp_path / "bad.csv")
    assert db.sql("FROM t").fetchall() == [(1, "two\nlines"), (3, "y")]
    assert "2.5" in (tmp_path / "bad.csv").read_text()


@pytest.mark.thorough
def test_sheets(db, book, save, tmp_path):
    path = book(March=[["n"], [3]], Blank=[], April=[["n"], [4]], hidden=["April"])
    with pytest.raises(skipstone.ProgrammingError, match=r'"March", "April" \(hidden\)\.'):
        db.load("t", path)
    with pytest.raises(skipstone.ProgrammingError, match='Did you mean "March"'):
        db.load("t", path, sheet="Marhc")
    with pytest.raises(skipstone.ProgrammingError, match="not a workbook"):
        db.load("t", save("n\n1\n"), sheet="March")
    db.load("t", path, sheet="april")
    db.sql("COPY t FROM ? (sheet 'March')", [path])
    db.load("t", save(book(Blank=[], May=[["n"], [5]]).read_bytes(), "no ending"))
    assert db.sql("FROM t").fetchall() == [(4,), (3,), (5,)]
    arguments = [str(tmp_path / "other"), "t", str(path), "--sheet", "May"]
    assert "Loaded 1 row" in CliRunner().invoke(load, arguments).output


def test_errors_formulas_and_long_integers(db, with_xml):
    path = with_xml(
        '<row><c><v>9007199254740993</v></c><c t="e"><f>1/0</f><v>#DIV/0!</v></c></row>'
        '<row><c t="e"><v>#N/A</v></c><c><f>1+1</f><v>2</v></c></row>'
        '<row><c t="str"><f>""</f><v></v></c><c><v>3</v></c></row>'
    )
    assert db.sql(f"FROM '{path}'").fetchall() == [(2**53 + 1, "#DIV/0!"), (None, "2"), (None, "3")]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ('<row r="2"><c r="B2"><f>1+1</f><v/></c></row>', "cell B2: The formula has no saved"),
        ('<row r="1048576"><c r="XFD1048576"><v>1</v></c></row>', "column XFD"),
        ('<row r="2"><c><v>1</v>', "Cannot read .* as a workbook"),
        pytest.param(None, "unpacks to over", marks=pytest.mark.thorough),
    ],
)
def test_what_is_refused(db, with_xml, rows, cause):
    with pytest.raises(skipstone.Error, match=cause):
        db.load("t", with_xml(rows or " " * (70 << 20)))


def test_a_number_cell_is_never_in_doubt(db, book):
    assert db.sql(f"FROM '{book([['a', 'b'], ['1,5', 1.234]])}'").fetchall() == [("1,5", 1.234)]


@pytest.mark.thorough
def test_a_date_before_the_first(db, book):
    with pytest.raises(skipstone.DataError, match="cell A2: A negative number"):
        db.load("t", book([["day"], [dt.date(1899, 1, 1)]]))


@pytest.mark.thorough
def test_errors_of_copy_to_name_their_own_cause(db, tmp_path):
    with pytest.raises(skipstone.ProgrammingError, match="nope"):
        db.sql(f"COPY (SELECT nope) TO '{tmp_path}/t.xlsx'")
    with pytest.raises(skipstone.ProgrammingError, match="must be a path"):
        db.sql("COPY (SELECT 1) TO '' (FORMAT xlsx)")


@pytest.mark.thorough
def test_through_the_server(server, book, save):
    rows = [["zip", "took"], ["007", dt.timedelta(hours=30)]]
    with closing(Account(server)) as account:
        remote = account.connect()
        for _ in range(2):
            remote.load("t", book(March=rows, April=[["n"], [1]]), sheet="March")
        remote.load("t", save('{"ZIP": 1.50}', "a.json"))
        assert remote.sql("FROM t").fetchall() == [*[tuple(rows[1])] * 2, ("1.50", None)]


def test_without_the_extra(db, book, monkeypatch):
    path = book([["n"], [1]])
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    for sql in (f"FROM '{path}'", f"COPY (SELECT 1) TO '{path}'"):
        with pytest.raises(skipstone.NotSupportedError, match=r"skipstone\[excel\]"):
            db.sql(sql)


def test_text_stays_text(db, tmp_path):
    texts = [
        "=1+1",
        "{=1}",
        "http://a.b",
        "007",
        "",
        " a ",
        "_x000D_",
        "a\r\n\x01",
        "<r>&</r>",
        None,
    ]
    db.write("t", [{"s": text, "n": "12", "x": 0.1 * 3} for text in texts])
    path = tmp_path / "t.xlsx"
    assert db.sql("COPY (FROM t WHERE n = ?) TO ? (SHEET ?)", ["12", str(path), "S"]).rowcount == 10
    assert db.sql(f"FROM '{path}'").fetchall() == db.sql("FROM t").fetchall()
    assert b"<f>" not in zipfile.ZipFile(path).read("xl/worksheets/sheet1.xml")


@pytest.mark.parametrize("is_all", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_what_is_written_loads_back(db, tmp_path, is_all):
    types = {
        "BIGINT": [str(2**53 + 1), "5"],
        "DOUBLE": ["nan", "-0.0", "1e300", "1e15", "1.234"],
        "DECIMAL(38, 10)": ["12345678901234567.89", "0.0000000001", "1.5"],
        "DATE": ["1899-12-31", "1900-02-28", "1900-03-01", "9999-12-31"],
        "TIMESTAMP": ["2024-01-02 03:04:05.000001", "9999-12-31 23:59:59.999", "2024-01-02"],
        "TIME": ["00:00:00", "23:59:59.999", "24:00:00", "01:02:03.000004"],
        "TIMESTAMPTZ": ["2024-01-02 03:04:05+05"],
    } | (VALUES | NESTED if is_all else {})
    make_tables(db, types)
    db.sql(f"COPY back TO '{tmp_path}/none.xlsx'")
    db.sql(f"COPY t TO '{tmp_path}/t.xlsx'; COPY back FROM '{tmp_path}/*.xlsx'")
    check_back(db)


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("SELECT repeat('a', 32768)", "32,767 characters"),
        ("SELECT NULL::TEXT AS a, NULL::TEXT AS b", "only NULLs"),
        pytest.param("SELECT NULL::INT FROM range(1048576)", "rows", marks=pytest.mark.thorough),
    ],
)
def test_what_a_sheet_cannot_hold(db, save, query, cause):
    with pytest.raises(skipstone.DataError, match=cause):
        db.sql(f"COPY ({query}) TO '{(path := save('old', 't.xlsx'))}'")
    assert path.read_text() == "old"


@pytest.mark.parametrize("cell", [7.5, dt.date(2024, 1, 31)])
def test_a_column_that_stays_text_for_one_cell_gets_a_notice(db, book, caplog, cell):
    db.load("t", book([["name", "n"], *[["a", cell]] * 20, [1, 'about "3"'], ["b", cell]]))
    assert db.sql("FROM t").types == ["VARCHAR", "VARCHAR"]
    [notice] = caplog.messages
    assert 'Column "n" stays text' in notice and 'about "3"' in notice

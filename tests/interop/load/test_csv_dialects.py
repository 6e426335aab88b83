"""A messy CSV file gives the rows of the clean file, or an error that names the cause."""

import bz2
import csv
import gzip
import io
import lzma
import random
import zipfile

import pyarrow as pa
import pytest
from seeds import seeds

import skipstone
from skipstone.interop.load.line_chunks import MAX_LINE_BYTES
from skipstone.store.temp_files import TempFiles

CLEAN = "id,city,qty\n1,Oslo,5\n2,Bonn,6\n3,Rome,7\n"
COLUMNS, ROWS = ["id", "city", "qty"], [(1, "Oslo", 5), (2, "Bonn", 6), (3, "Rome", 7)]
TABLE = "CREATE TABLE t (id INT, city VARCHAR, qty INT)"


def _zip(data, *others):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in others:
            archive.writestr(name, "\0")
        archive.writestr("trip/rows.csv", data)
    return sink.getvalue()


PACKERS = {
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "gzip": lambda data: gzip.compress(data, 1),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "zip": _zip,
}


def _read(db, path):
    result = db.sql(f"FROM '{path}'")
    return result.columns, result.fetchall()


def test_what_surrounds_the_table_makes_no_difference(db, save):
    titles = [
        "Trips\nMay 3, 2023\n\n",
        "Trips, by city, all years, draft\n\n",
        "Printed,2023-05-03\nPage,1\n\n",
        "Trips in May,,\n,,\n",
        "Trips in May,,\nPrinted,2023-05-03,\n,,\n",
        "# made by hand, sorry\n",
        "# made by hand, twice, sorry\n# in May\n",
        "# a, b\n# c\n" * 12,
        '"Trips\n',
        '"Big" trips\r\n',
    ]
    for content in [
        *(title + CLEAN for title in titles),
        CLEAN.replace("qty", "qty,,"),
        CLEAN.replace("\n", ",\n").replace("qty,", "qty"),
        CLEAN.replace("city,qty", ' "city",  "qty"'),
        *(("\ufeff" + CLEAN).encode(each) for each in ("utf-16-le", "utf-16-be", "utf-32-le")),
        _zip(CLEAN, "trip/.DS_Store", "__MACOSX/trip/._rows.csv", "trip/Thumbs.db"),
    ]:
        assert _read(db, save(content)) == (COLUMNS, ROWS), content


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_title_that_names_a_column(db, save, delimiter):
    db.sql(TABLE)
    titles = ["City\n\n", "city\n", "City,,\n,,\n", "City,,\n", "Trips\ncity\n"]
    for title in titles:
        db.load("t", save((title + CLEAN).replace(",", delimiter)))
    assert db.sql("FROM t").fetchall() == ROWS * len(titles)
    with pytest.raises(skipstone.DataError, match="skip 1"):
        db.load("t", save("City,,\nid,note,town\nx,y,z\n"), add_columns=True)
    for header in ("zone,city", "zone,town"):
        with pytest.raises(skipstone.Error, match=r"zone|--skip"):
            db.load("t", save(f"City\n{header}\nN,Oslo\nS,Rome\n".replace(",", delimiter)))


def test_one_column_of_a_tsv_file_is_not_split_at_commas(db, save):
    path = save("FullName\nSmith, John\nDoe, Jane\nRoe, Jim\n", "a.tsv")
    assert _read(db, path) == (["FullName"], [("Smith, John",), ("Doe, Jane",), ("Roe, Jim",)])
    db.load("t", save("Full Name\n\nSmith, John\nDoe, Jane\n", "a.tsv"), header=True)
    assert db.sql("FROM t").fetchall() == [(None,), ("Smith, John",), ("Doe, Jane",)]


def test_a_line_with_none_of_the_tables_names_is_not_taken_for_a_header(db, save):
    db.sql("CREATE TABLE t (name TEXT, n INT, zip TEXT)")
    for first in ("Ann,1,SW1A 1AA", "Ann,,SW1A 1AA", "Ann,oops,SW1A 1AA", "who,count,code"):
        with pytest.raises(skipstone.DataError, match=r"line 1: .*HEADER true \| false"):
            db.sql(f"COPY t FROM '{save(first + chr(10) + 'Bob,2,10001')}'")
    db.sql("CREATE TABLE u (v DOUBLE, b BOOL, i INTERVAL)")
    with pytest.raises(skipstone.DataError, match="line 1: This line"):
        db.sql(f"COPY u FROM '{save('NaN,yes,1 day' + chr(10) + '2.5,true,01:00:00')}'")
    path = save("who,count,code\nBob,2,10001\n")
    db.sql(f"COPY t FROM '{path}' (HEADER)")
    assert db.sql("FROM t").fetchall() == [("Bob", 2, "10001")]


@pytest.mark.parametrize(
    "text",
    [
        "2024-01-01,nan,5\n2024-01-02,3.5,6\n2024-01-03,4,7\n",
        "1,Ann,SW1A 1AA\n2,Bob,10001\n3,Cy,94110\n",
        "31-Jan-2024,Rent,-\n29-Feb-2024,Food,1\n01-Mar-2024,Gas,2\n",
        "0,1\n1.5,2.5\n3.5,4.5\n",
        "Ann,x,2024\nBob,y,4\nCy,z,5\n",
        "Ann,1950,2000,2050\nBob,100,400,700\nCy,200,500,800\n",
        "Ann,NA\nBob,15\nCy,9\n",
        "Ann,,Paris\nBob,15,Oslo\nCy,9,Lima\n",
        "Ann,\\N,\\N\nBob,15,2024-01-01\nCy,9,2024-01-02\n",
        "A-100,$12.50\nA-101,$13.00\nA-102,$9.00\n",
        "Ann,2:30 PM\nBob,3:15 PM\nCy,9:00 AM\n",
        "Ann,12%\nBob,15%\nCy,9%\n",
        "land,2020,2021,2022\nFR,1950,2100,2300\nDE,820,818,832\n",
        "region,0-17,18-64,65+\nN,1,2,3\nS,4,5,6\n",
        "club,2022/23,2023/24\nA,1,2\nB,3,4\n",
        ",0,1\n0,1.5,2.5\n1,3.5,4.5\n",
        "tea,$12\njam,$3.00\noil,-$4.10\n",
        "A-100,x\nB-101,y\nC-102,z\n",
        "Ann,-\nBob,1\nCy,3\n",
        "Ann,n.a.\nBob,1\nCy,3\n",
        "Ann,absent,--\nBob,2,4\nCy,3,5\n",
        "ca8e2fa1-8b54,x\n0b7d11c9-ee20,y\nfe9a03bb-71c4,z\n",
        "Ann,USD 12.50\nBob,EUR 3.20\nCy,GBP 1.00\n",
        "Ann,inf\nBob,1.5\nCy,2.5\n",
        "Infinity,red\n0.5,blue\n0.7,red\n",
        "A-100,TBD\nA-101,4\nA-102,5\n",
        "S1,ND,NA\nS2,0.4,1\nS3,0.5,2\n",
        "A-100,NaT\nB-101,2024-01-01\nC-102,2024-01-02\n",
        "Ann,2021,2020\nBob,15,30\nCy,1,2\n",
        "NO,2024\nDK,NA\nSE,3\n",
        "Rent,500,400\nFood,$300,$200\nGas,$30,$20\n",
    ],
)
def test_a_first_line_that_is_only_partly_like_the_rows_is_in_doubt(db, save, text):
    with pytest.raises(skipstone.DataError, match=r"line 1: .*--no-header"):
        db.load("t", save(text))
    assert db.load("t", save(text), header=False).rowcount == 3


@pytest.mark.parametrize(
    "day", ["3{}-Jan-2024", '"Jan 3{}, 2024"', "1/3{}/2024 2:30 PM", "2024-01-3{} 10:00:00 UTC"]
)
def test_a_date_in_any_spelling_shows_the_first_line_to_be_a_row(db, save, day):
    assert len(_read(db, save(f"{day.format(0)},Rent\n{day.format(1)},Food\n"))[1]) == 2


def test_the_options_that_a_doubtful_header_asks_for_load_the_file(db, save):
    db.sql("CREATE TABLE t (item TEXT, y23 INT, y24 INT)")
    path = save("Sales\n\nproduct,2023,2024\nPen,1,2\nInk,3,4\n")
    with pytest.raises(skipstone.DataError, match=r"HEADER true .*SKIP 2"):
        db.sql(f"COPY t FROM '{path}'")
    db.sql(f"COPY t FROM '{path}' (SKIP 2, HEADER true)")
    assert db.sql("FROM t").fetchall() == [("Pen", 1, 2), ("Ink", 3, 4)]
    assert len(_read(db, save("Name\nAnn\nBob\n\nCy\nDi\n"))[1]) == 5


def test_one_column_that_starts_with_a_blank_line(db, save):
    assert _read(db, save("n\n\n1\n2\n")) == (["n"], [(None,), (1,), (2,)])
    path = save("Sales\n\nname\nAnn\n")
    with pytest.raises(skipstone.DataError, match="--skip 2"):
        db.load("t", path)
    db.load("t", path, skip=2)
    db.load("t", save("name\n\nBob\nCy\n"))  # the table's name settles it
    assert db.sql("SELECT name FROM t").fetchall() == [("Ann",), (None,), ("Bob",), ("Cy",)]


def test_a_plain_value_above_those_with_commas_is_no_title(db, save):
    places = ["Singapore", "Paris, France", "Oslo, Norway"]
    path = save("\n".join(["Place", *places]), "a.tsv")
    assert _read(db, path) == (["Place"], [(each,) for each in places])


@pytest.mark.parametrize(
    "text",
    [
        "Tags\nred,blue\ngreen,pink\n",
        "staff_export\nname,city\nAnn,Paris\nBob,Oslo\n",
        "Sales report\nAnn,5\nBob,6\n",
        "# made by tool\n1.0,2.0\n3.0,4.0\n",
        "Full name\nSmith,John\nDoe,Jane\nRoe,Ann\n",
        "Tags\nred\nred,blue\ngreen,pink\n",
        "Tags\nred\n\nred,blue\ngreen,pink\n",
        "Address\nunknown\nMain St,12b\nHigh St,4\nElm St,7\n",
    ],
)
def test_a_typed_list_with_a_comma_in_it_has_no_titles(db, save, text):
    with pytest.raises(skipstone.DataError, match=r"line 1: .*one column"):
        db.load("t", save(text))


def test_years_that_are_taken_for_names_get_a_notice(db, save, caplog):
    db.load("t", save("item,2023,2024\nPen,1,4\nInk,2,5\n"))
    assert "--no-header" in caplog.text


def test_a_faulty_first_row_with_a_year_is_not_taken_for_the_header(db, save):
    with pytest.raises(skipstone.DataError, match=r"line 1: .*--header"):
        db.load("t", save("Ann,2023,oops\nBob,2021,4\nCy,2020,5\n"))


def test_dates_as_column_names(db, save):
    path = save("Land,2024-01-01,2024-01-02\nNO,1,2\nSE,3,4\n")
    assert _read(db, path) == (["Land", "2024-01-01", "2024-01-02"], [("NO", 1, 2), ("SE", 3, 4)])


def test_the_first_line_is_a_row_or_a_header(db, save):
    for content, columns in [
        ("2024-01-01 00:00:00,a,x\n2024-01-01 01:00:00,b,y\n", ["column0", "column1", "column2"]),
        ("Sales by year,,\n,,\nitem,2023,2024\nPen,1,2\nInk,3,4\n", ["item", "2023", "2024"]),
        ("land,2023,2022,2021\nFR,6,5,4\nDE,7,1,2\n", ["land", "2023", "2022", "2021"]),
        ("Name,Year,NA,EU\nWii,2006,41.4,29.0\nGo,2007,1.5,2.5\n", ["Name", "Year", "NA", "EU"]),
        ("id,,v\n1,2,3\n4,5,6\n", ["id", "column1", "v"]),
        ("gene1,gene2,r\ngene12,gene77,0.5\ngene3,gene4,1\n", ["gene1", "gene2", "r"]),
        ("address1,city\n12 Main St,Oslo\n3 Elm St,Rome\n", ["address1", "city"]),
        ("file,SHA-256\na.txt,9f86d0\nb.txt,60303a\n", ["file", "SHA-256"]),
        ("item,% 2024,% 2023\ntea,12%,9%\njam,3%,4%\n", ["item", "% 2024", "% 2023"]),
        ("sample,Na\nrain,0.4\nsea,10.8\n", ["sample", "Na"]),
        ("col1,col2\nA100,red\nB200,blue\n", ["col1", "col2"]),
        ("#,name\n1,Ann\n2,Bob\n", ["#", "name"]),
        ("day,a,b\nMon,nan,inf\nTue,0.1,2\n", ["day", "a", "b"]),
        ("day,a,b\nMon,-,<0.5\nTue,0.1,2\n", ["day", "a", "b"]),
        ("key,value\nhost,localhost\nport,5432\n", ["key", "value"]),
        ("Item,01-Jan-24,01-Feb-24\nTea,1,2\nJam,3,4\n", ["Item", "01-Jan-24", "01-Feb-24"]),
        ("##v=4\n##by=me\n#CHROM\tPOS\nX\t1\nY\t2\n", ["#CHROM", "POS"]),
    ]:
        names, rows = _read(db, save(content))
        assert (names, len(rows)) == (columns, 2), content


def test_amounts_of_mixed_scales_are_numbers(db, save):
    assert _read(db, save("price\n2.5\n2.40\n10\n1\n"))[1] == [(2.5,), (2.4,), (10,), (1,)]
    db.load("t", save("price\n2.5\n2.50\n"), decimal_separator=".")
    assert db.sql("FROM t").fetchall() == [(2.5,), (2.5,)]


@pytest.mark.parametrize(
    "labels",
    [
        ["1.25", "1.1", "1.10"],
        ["1.05", "1.12", "1.120"],
        ["2.5", "3", "3.0"],
        ["250.01", "250.0", "250.00"],
        ["2,5", "1,1", "1,10"],
        ["2.5", "5", "5."],
        ["2.5", ".5", "0.5"],
        ["2.5", "+1.5", "1.5"],
        ["2.5", "1000", "1e3"],
        ["2.5", "0.00001", "1e-05"],
        ["2.5", "-0.00001", "-1e-05"],
        ["2.5", "1.5E-07", "1.5e-07"],
        ["2.5", "0.1", "0.10000000000000001"],
        ["2,5", "1,5e1", "15"],
    ],
)
def test_labels_that_would_be_equal_as_numbers_stay_text(db, save, caplog, labels):
    other, short, long = labels
    for first, last in [(other, [short, long]), (short, [other, long]), (long, [other, short])]:
        caplog.clear()
        texts = [first] * 3000 + last
        path = save("n;version\n" + "".join(f"1;{text}\n" for text in texts))
        assert _read(db, path)[1] == [(1, text) for text in texts]
        assert f"{short} and {long} would be equal" in caplog.text


def test_numbers_in_any_spelling_are_numbers_while_they_differ(db, save):
    texts = ["5.", ".5", "+1.5", "1e3", "1e-05", "0.00002", "-0.0", "0.0", "6"]
    assert _read(db, save("x\n" + "\n".join(texts)))[1] == [(float(text),) for text in texts]


def test_json_with_a_utf16_byte_order_mark(db, save):
    for name in ("rows.json", "rows"):
        path = save('[{"city": "Köln"}]'.encode("utf-16"), name)
        assert _read(db, path) == (["city"], [("Köln",)])


def test_a_title_as_wide_as_the_table(db, save):
    path = save("Trips, May, 2023\n" + CLEAN)
    with pytest.raises(skipstone.DataError, match=r"line 1: .*--skip 1"):
        db.load("t", path)
    db.load("t", path, skip=1)
    db.load("t", path)  # the table's names settle it
    assert db.sql("FROM t").fetchall() == ROWS * 2


def test_what_is_in_doubt_or_damaged_is_refused(db, save):
    for content, message in [
        ("Trips\n1,2,3\n4,5,6\n", "line 1: .*--skip"),
        ("# by me, today\nname,city\nAnn,Oslo\n", "line 1: .*--skip 1"),
        ('id,"city,qty\n1,Oslo,5\n', "line 1: A quote.*--quote"),
        ('id,"city,qty\n1,Oslo 5",5\n2,Bonn,6\n', "line 1: A quote.*--quote"),
        ('id\tname\n1\t"Hi"\n2\t"a\n3\tb"\n', "line 3: A quote would join.*--quote"),
        ("# by me\nname\nAnn\n", "line 1: .*--skip 1"),
        ("Genres\nAction|Drama\nComedy|Drama\nHorror|War\n", "line 1: This has one field"),
        ("Genres\nDrama\nAction|Drama\nComedy|War\n", "line 1: This has one field"),
        ("Sales\n\nname\nAnn\n\nBob\n", "line 1: .*--skip 2"),
        ("Sales,\n,\nname,\nAnn,\n", "line 1: .*--skip 2"),
        ("Name,,\n,,\nAnn,absent,ill\nBob,3,4\n", "line 1: .*--skip 2"),
        ("Codes\nnone\nA|B\n1|2\n", "line 1: This has one field"),
        ("Guests\nInternal use\n\nname\nAnn\nBob\n", "line 1: .*--skip 3"),
        ("Name\nSmith, John\nDoe, Jane\nRoe, Jim\n", "line 1: This has one field"),
        ("Friday, March 1, 2024\nname,city,role\nAnn,Oslo,dev\n", "line 1: .*--skip 1"),
        ("Report,Sales,\nOwner,Ann,\n,,\nname,city,role\nAnn,Oslo,dev\n", "line 1: .*--skip 3"),
        ("Trips,2024\nname,qty\nAnn,1\nBob,NA\nCy,3\n", "line 1: .*--skip 1"),
        ("Trips,2024\nname,price\nAnn,$1.50\nBob,$2.00\n", "line 1: .*--skip 1"),
        ("# made by hand, twice, sorry\n" + CLEAN, "line 1: .*--skip 1"),
        ("Trips, by city, all years, draft\n" + CLEAN, "line 1: .*--skip 1"),
        ("name,trips\nAnn,2\n\n" + CLEAN, "line 1: .*--skip 3|line 4: It has 3 fields"),
        ("Name,2023,2024\nAnn,absent,ill,late\nBob,3,4,ok\n", "line 1: .*--skip 1"),
        ("Al,1\nBo,2\nCy,none,ill\nDi,3,ok\nEd,4,ok\n", "line 1: .*--skip 2"),
        ("Trips\n\nid\n1\n2\n", "line 1: .*--skip 2"),
        ("May 3, 2023\nname,city,land\nAnn,Oslo,NO\n", "line 1: .*--skip 1"),
        ("Movie genres\n\nAction|Drama\nComedy|War\nWar|Drama\n", "line 1: This has one field"),
        ("report,final\nid,amount\n1,2\n", "line 1: .*--skip 1"),
        ("report,final\n\nname,city\nAnn,Oslo\n", "line 1: .*--skip 2"),
        ("contacts,,\nName,City,Land\nAnn,Oslo,NO\n", "line 1: .*--skip 1"),
        ("Contacts,,\n,City,Land\nAnn,Oslo,NO\n", "line 1: .*--skip 1"),
        ('id\tt\n1\t"Best of\n5\tVinyl 12" \n7\tx\n', "line 2: A quote would join"),
        ('id\tt\n1\t "a\n5\t7"\n7\tx\n', "line 2: A quote would join"),
        ("Sales,,\nitem,2024,2023\nPen,1,2\nInk,3,4\n", "line 1: .*--skip 1"),
        ("Contacts,,\nInternal use,,\nname,city,land\nAnn,Oslo,NO\n", "line 1: .*--skip 2"),
        ('id\tt\n1\t"a\n5\t7" "b"\n7\tx\n', "line 2: A quote would join"),
        ("Guests,\nname,city\nAnn,Oslo\n", "line 1: .*--skip 1"),
        (CLEAN + '4,"",8,\n', "line 5: It has 4 fields"),
        (CLEAN + "0,Bern,\n" * 30_000 + "4,Bern,8,\n", "line 30005: It has 4 fields"),
        (CLEAN + "4,Bern,8,\n", "line 5: It has 4 fields"),
        (CLEAN + "4,Bern,8,", "line 5: It has 4 fields"),
        ("a,b\n1,2,\n3,4,\n5,6,,\n", "line 4: It has 4 fields"),
        ("a,b\n1,2,\n3,4,\n5,6,7\n", "line 4: It has 3 fields"),
        (CLEAN + "4,Bern,8\0\0\0", "line 5: .*NUL"),
        (PACKERS["gzip"]((CLEAN + '4,"Be').encode()), "line 5: A quote"),
        (",".join(f"c{at}" for at in range(10_001)), "at most 10,000 columns"),
    ]:
        with pytest.raises(skipstone.Error, match=message):
            db.load("t", save(content))
    assert db.sql("SHOW TABLES").fetchall() == []


def test_an_extra_field_that_is_null_goes_to_the_rejects(db, save, tmp_path):
    db.sql(TABLE)
    for null in ("", "NA"):
        bad = f"4,8,9,{null}\n"
        db.load("t", save(CLEAN + bad), null=null, rejects=tmp_path / "bad")
        assert (tmp_path / "bad").read_text() == "id,city,qty\n" + bad
    assert db.sql("FROM t").fetchall() == ROWS * 2


def test_quotes_in_tsv(db, save, caplog):
    start = "id\tsize\n" + "0\tnone\n" * 300
    path = save(start + '1\t"wide\n2\ttall\n3\t7"\n4\tlow\n', "a.tsv")
    assert _read(db, path)[1][300:] == [(1, '"wide'), (2, "tall"), (3, '7"'), (4, "low")]
    assert "line 302" in caplog.text
    assert db.load("told", path, quote='"').rowcount == 302
    assert _read(db, save(start + '1\t"two\nlines"\n', "a.tsv"))[1][-1] == (1, "two\nlines")


@pytest.mark.parametrize("line", ["{0}\n", '{{"n": {0}}}\n'])
def test_a_truncated_compressed_file_is_refused(db, save, line):
    data = "".join(map(line.format, range(40_000))).encode()
    for pack in PACKERS.values():
        packed = pack(data)
        with pytest.raises(skipstone.Error, match="cut"):
            db.load("t", save(packed[: len(packed) * 9 // 10], "cut"))


@pytest.mark.parametrize(
    "packing",
    [pytest.param(name, marks=[pytest.mark.thorough] * (name != "lz4")) for name in PACKERS],
)
def test_a_decompression_bomb_is_refused_before_it_is_written(db, save, monkeypatch, packing):
    written, writer = [], TempFiles.writer

    def counting(temp_files, path):
        written.append(open(path, "ab"))  # noqa: SIM115
        return writer(temp_files, path)

    monkeypatch.setattr(TempFiles, "writer", counting)
    for start, filler, message in [
        (b'4,"', b'""x, ""\n', "line 5: A quote is not closed"),
        (b"4,", b"xxxxxxxx", "line 5: It is longer than 16 MB"),
    ]:
        data = CLEAN.encode() + start + filler * (MAX_LINE_BYTES // 7)
        with pytest.raises(skipstone.DataError, match=message):
            db.load("t", save(PACKERS[packing](data)))
    for file in written:
        with file:
            assert file.seek(0, io.SEEK_END) < 1000


@pytest.mark.thorough
def test_an_unclosed_quote_in_a_large_uncompressed_file_goes_to_the_rejects(db, save, tmp_path):
    rows = f"5,{'x' * 1000},5\n" * 20_000
    assert (
        db.load("t", save(CLEAN + '4,"a,4\n' + rows), rejects=tmp_path / "bad").rowcount == 20_003
    )


NAMES = [
    "id", "Sales report", "# note", " a", "a", "x;y", "p,q", "1", "2024", 'say "x"',
    "two\nlines", "sep=;", "a|b",
]  # fmt: skip
TEXTS = [
    None, None, "", " ", "id", "# note", "Sales report", "a,b", "a;b", "1;2", "a\tb", "7", "NA",
    '"', '"x"', ' "x"', "a\nb", "a\r\nb", ",",
]  # fmt: skip
OPTIONS = [
    ("", ""),
    ("", ""),
    ("(DELIMITER ';')", ""),
    ("(DELIMITER '\t')", ""),
    ("(DELIMITER '::')", "(DELIMITER '::')"),
    ("(HEADER false)", "(HEADER false)"),
    ("(NULL 'nil')", "(NULL 'nil')"),
    ("(FORCE_QUOTE *)", ""),
    ("(QUOTE '''', ESCAPE '''')", "(QUOTE '''')"),
    ("(ESCAPE '\\')", "(ESCAPE '\\')"),
]


@pytest.mark.parametrize("seed", seeds(12))
def test_copy_reads_back_what_it_wrote(db, tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "t.csv"
    for written, read in OPTIONS:
        names = [
            '"' + name.replace('"', '""') + '"' for name in rng.sample(NAMES, rng.randint(1, 3))
        ]
        types = [rng.choice(["VARCHAR", "VARCHAR", "INT"]) for _ in names]
        columns = ", ".join(map(" ".join, zip(names, types, strict=True)))
        rows = [
            tuple(rng.choice(TEXTS if type_ == "VARCHAR" else [None, 1, 2024]) for type_ in types)
            for _ in range(rng.randint(0, 4))
        ]
        rows += [(None,) * len(names)] * rng.randint(0, 1)
        rng.shuffle(rows)
        db.sql(f"CREATE OR REPLACE TEMP TABLE t ({columns})")
        for row in rows:
            db.sql(f"INSERT INTO t VALUES ({', '.join('?' * len(row))})", row)
        db.sql(f"COPY t TO '{path}' {written}; DELETE FROM t")
        # A file of one column does not show its delimiter.
        options = written if len(names) == 1 and "DELIMITER" in written else read
        try:
            db.sql(f"COPY t FROM '{path}' {options}")
        except skipstone.DataError as error:
            if "HEADER false" not in options or "Give --delimiter" not in str(error):
                raise
            db.sql(f"COPY t FROM '{path}' (HEADER false, DELIMITER ',')")
        assert db.sql("FROM t").fetchall() == rows, (columns, written, path.read_bytes())


@pytest.mark.parametrize(
    ("written", "read"), [("PARTITION_BY p", "FORMAT csv"), ("QUOTE ''", "QUOTE ''")]
)
def test_rows_of_nulls_that_copy_cannot_mark(db, tmp_path, written, read):
    db.sql(
        "CREATE TABLE t (a INT, b INT, p INT); INSERT INTO t VALUES (1, 2, 3), (NULL, NULL, NULL)"
    )
    db.sql(f"COPY t TO '{tmp_path}/out' (FORMAT csv, {written}); DELETE FROM t")
    db.sql(f"COPY t FROM '{tmp_path}/out' ({read})")
    assert db.sql("FROM t ORDER BY a").fetchall() == [(1, 2, 3), (None, None, None)]


@pytest.mark.parametrize(
    "text",
    [
        "Name,Score,\nAl,1,\nAnn,absent,ill\nBob,3,\nCy,4,\n",
        "#,name,score\nA1,Ann,absent\nA2,Bob,3\nA3,Cy,4\n",
        "# id, name, score\nA1, Ann, absent\nA2, Bob, 3\nA3, Cy, 4\n",
        "Name, Score,\nAnn, absent, ill\nBob, 3, ok\nCy, 4, ok\n",
        "Name,Score,\n\nAnn,absent,ill\nBob,3,ok\nCy,4,ok\n",
        "#id,name,score\n\nA1,Ann,absent\nA2,Bob,3\nA3,Cy,4\n",
    ],
)
def test_a_header_above_a_row_of_words_is_not_skipped_as_a_title(db, save, text):
    with pytest.raises(skipstone.DataError, match="header"):
        db.load("t", save(text))
    assert (
        db.load("t", save(text), header=True).rowcount
        == len(text.replace("\n\n", "\n").splitlines()) - 1
    )


@pytest.mark.parametrize(
    "text",
    [
        "Trips,,\n" + CLEAN,
        "Sales report,,Confidential\nname,city,n\nAnn,Oslo,1\n",
        ",Staff,May\nname,city,n\nAnn,Oslo,1\n",
        ",,Sales\nname,city,n\nAnn,Oslo,1\n",
        "Staff,,2024-01-01\nname,city,land\nAnn,Oslo,NO\n",
        "Report:,Sales,\nname,city,land\nAnn,Oslo,NO\n",
        "Sales,,\nitem,2023,2024\nPen,1,2\nInk,3,4\n",
        "2024-03-01,,\nname,city,land\nAnn,Oslo,NO\n",
        "2024,,\nitem,2024,2023\nPen,1,2\n",
        "2024,\nname,city\nAnn,Oslo\n",
        ",Contacts,\nname,city,land\nAnn,Oslo,NO\n",
        "Sales,EUR,\nitem,2023,2024\nPen,1,2\nInk,3,4\n",
        "rain,snow\nmm,mm\n3,21\n4,22\n",
    ],
)
def test_what_may_be_a_padded_title_is_not_taken_for_the_header(db, save, text):
    with pytest.raises(skipstone.DataError, match="skip 1"):
        db.load("t", save(text))
    db.load("t", save(text), skip=1, header=True)
    assert db.sql("SELECT count(*) FROM t").fetchone() == (text.count("\n") - 2,)


@pytest.mark.parametrize(
    "rows",
    [
        "1,red,dark\n2,blue,pale",
        "Ann,NA,x\nBob,3,y",
        "Ann,$5,x\nBob,$6,y",
        "Ann,<0.5,x\nBob,3,y",
        "Ann,12kg,5kg\nBob,3,4",
        "Ann,#DIV/0!,#REF!\nBob,3,4",
        "Ann,absent,absent\nBob,3,4",
        "Ann,absent,ill\nBob,3,4",
        "Ann,2023,2024\nBob,3,4",
        "Ann,absent,ok\nBob,3,ok",
        "Ann,Oslo,unknown\nBob,Rome,31",
        "\nAnn,Oslo,dev\nBob,Rome,ops",
        "\nAnn,absent,ill\nBob,3,4",
        "Ann,absent\nBob,3",
    ],
)
def test_a_header_with_unnamed_columns_is_not_skipped_as_a_title(db, save, rows):
    path = save(f"Name{',' * (rows.count(',') // 2)}\n{rows}\n")
    with pytest.raises(skipstone.DataError, match=r"line 1: .*--header"):
        db.load("t", path)
    assert db.load("t", path, header=True).rowcount == 2


@pytest.mark.parametrize(
    "table",
    [
        ",,\nregion,0-14 years,65+ years\nN,1,2\nS,2,3",
        ",,\nregion,2024 total,$ amount\nN,1,2\nS,2,3",
        ",,\nname,type,len\nname,text,20\nage,int,4",
    ],
)
def test_a_padded_title_above_a_plain_header_is_skipped(db, save, table):
    columns, rows = _read(db, save(f"Annual report,,\n{table}\n"))
    assert (",".join(columns), len(rows)) == (table.splitlines()[-3], 2)


@pytest.mark.parametrize("delimiter", [";", "\t", "|"])
def test_a_point_that_may_set_thousands_apart_is_not_guessed(db, save, caplog, delimiter):
    path = save("k;qty\n1.1;1.200\n1.2;7\n".replace(";", delimiter))
    assert _read(db, path)[1] == [(1.1, "1.200"), (1.2, "7")]
    assert "may be thousands or fractions" in caplog.text
    path = save("share;qty\n0.5;1.200\n0.25;7.000\n".replace(";", delimiter))
    assert _read(db, path)[1] == [(0.5, 1.2), (0.25, 7)]


def test_nor_is_it_in_a_file_of_one_column(db, save):
    assert _read(db, save("qty\n1.200\n900\n"))[1] == [("1.200",), ("900",)]
    db.sql(f"COPY (SELECT unnest([1.125, 2]) AS qty) TO '{(book := save('', 'a.xlsx'))}'")
    assert _read(db, book)[1] == [(1.125,), (2,)]


def test_json_strings_that_would_be_equal_as_numbers_stay_text(db, save):
    path = save('{"x": "1.10", "y": 1.10}\n{"x": "1.1", "y": 1.1}\n{"x": 2, "y": 2}', "a.jsonl")
    rows = _read(db, path)[1]
    assert len({x for x, _ in rows}) == 3 and [y for _, y in rows] == [1.1, 1.1, 2]


def test_an_unnamed_index_is_no_sign_of_a_title(db, save):
    assert db.load("levels", save(",,v\na,x,red\na,y,blue\n")).rowcount == 2
    db.load("t", save(",min,max\nyear,2019,2024\nprice,3,40\n"))
    assert db.sql("FROM t").fetchall() == [("year", 2019, 2024), ("price", 3, 40)]


def test_quotes_in_the_middle_of_a_field_are_not_dropped(db, save):
    with pytest.raises(skipstone.DataError, match="line 3"):
        db.load("t", save('id,t\n0,"x"\n1,"Heroes" "Low"\n2,x\n'))
    db.load("t", save('id,t\n1,"""Heroes"" ""Low"""\n2," "\n'))
    assert db.sql("SELECT t FROM t").fetchall() == [('"Heroes" "Low"',), (" ",)]


def test_rows_above_the_header_are_not_skipped_as_titles(db, save):
    db.sql(TABLE)
    with pytest.raises(skipstone.DataError, match="line 1: This may be the header"):
        db.load("t", save("1,Oslo,5\nid,city,qty\n2,Bonn,6\n"))


@pytest.mark.parametrize(
    "rows",
    [
        [("k", "def f():\n\treturn 1"), ("m", "pass")],
        [(1, "bought\n2\tapples\n3\tpears"), (2, "nothing")],
        [(1, "bought\n2\tapples")],
    ],
)
def test_a_quoted_value_whose_lines_may_be_rows_is_not_split(db, save, rows):
    csv.writer(text := io.StringIO(), "excel-tab").writerows([("name", "code"), *rows])
    path = save(text.getvalue(), "rows.tsv")
    with pytest.raises(skipstone.DataError, match="line 2"):
        db.load("t", path)
    db.load("t", path, quote='"')
    assert db.sql("FROM t").fetchall() == rows


@pytest.mark.thorough
def test_a_long_last_value_in_a_compressed_file(db, save):
    value = "a line\n" * (10 << 17)
    db.load("t", save(PACKERS["gzip"](f'{CLEAN}4,"{value}",8'.encode())))
    assert db.sql("SELECT count(*), max(length(city)) FROM t").fetchone() == (4, len(value))

"""JSON keeps the digits of its numbers and all its keys, or the load says where it cannot."""

import bz2
import gzip
import json
import re
from decimal import Decimal

import pytest

import skipstone

LONG = "12345678901234567.89"


def rows(db, query="FROM t"):
    return db.sql(query).fetchall()


@pytest.mark.parametrize(
    "numbers",
    [
        [LONG, "1"],
        ["0.30000000000000004", "1.50", "1e3"],
        ["9223372036854775807", "-1"],
        ["9223372036854775808"],
        ["9007199254740993", "0.5"],
        ["1e-400", "1e400"],
    ],
)
@pytest.mark.thorough
def test_a_new_column_is_inferred_as_for_csv(db, save, numbers):
    ours = db.sql(f"""FROM '{save("".join(f'{{"x": {n}}}' for n in numbers), "a.json")}'""")
    theirs = db.sql(f"FROM '{save(chr(10).join(['x', *numbers]))}' AS t")
    assert (ours.types, ours.fetchall()) == (theirs.types, theirs.fetchall())


def test_digits_at_any_depth(db, save):
    nested = f'{{"k":[{LONG},1.50,-0,"a\\" 1.0"]}}'
    line = (
        f'{{"j": {nested}, "v": 1.50, "h": {2**100}, "m": {{"a": {{"D": [{LONG}]}}, "A": null}}}}'
    )
    db.sql("CREATE TABLE t (j JSON, v TEXT, h HUGEINT, m MAP(TEXT, STRUCT(d DECIMAL(38, 2)[])))")
    db.load("t", path := save(line, "a.jsonl"))
    assert rows(db) == [(nested, "1.50", 2**100, {"a": {"d": [Decimal(LONG)]}, "A": None})]
    db.load("new", path)
    assert rows(db, "SELECT j, m FROM new") == [(nested, f'{{"a":{{"D":[{LONG}]}},"A":null}}')]
    with pytest.raises(skipstone.DataError, match=r"line 1.*cannot hold"):
        db.load("t", save(f'{{"m": {{"a": {{"d": [{LONG}{"0" * 30}1]}}}}}}', "a.jsonl"))


def test_keys_in_another_case_or_empty(db, save):
    first = save(
        '{"Id": 1, "": "x", "s": {"a": 1}, "e": {"": 1}}\n{"ID": 2, "s": {"A": 2}}', "1.json"
    )
    second = save('[{"": "y", "id": 3, "S": {"a": 3}}]', "2.json")
    expected = [(1, "x", {"a": 1}, '{"":1}'), (2, None, {"a": 2}, None), (3, "y", {"a": 3}, None)]
    for _ in range(2):
        db.load("t", first, second)
    assert db.sql("FROM t").columns == ["Id", "column0", "s", "e"]
    assert rows(db) == expected * 2


@pytest.mark.parametrize("twice", ['{"a":1,"a":2}', '{"a":1,"A":2}'])
@pytest.mark.thorough
def test_two_keys_never_become_one(db, save, tmp_path, twice):
    with pytest.raises(skipstone.DataError, match=r'a\.jsonl", line 3: .*"a" twice'):
        db.load("t", save(f'{{"a": 0}}\n\n{twice}\n', "a.jsonl"))
    with pytest.raises(skipstone.DataError, match=r'a\.json", row 2: .*"a" twice'):
        db.load("t", save(f'[{{"a": 0}}, {twice}]', "a.json"))
    nested = save(f'{{"s": [{{"a": 0}}]}}\n{{"s": [{twice}]}}\n{{"s": [7]}}\n', "a.jsonl")
    db.load("t", save(f'{{"s": [{twice}]}}', "b.jsonl"))
    assert rows(db) == [(f"[{twice}]",)]
    db.sql("CREATE TABLE typed (s STRUCT(a INT)[])")
    with pytest.raises(skipstone.DataError, match=r'line 2: Column "s".*twice'):
        db.load("typed", nested)
    assert db.load("typed", nested, rejects=tmp_path / "bad").rowcount == 1


def test_empty_objects(db, save):
    path = save('{"s": {}, "l": [{"a": "\\"{}"}, { }]}\n{"s": {"a": 1}}\n{}', "a.jsonl")
    db.load("t", path)
    db.load("t", path)
    first = ({"a": None}, [{"a": '"{}'}, {"a": None}])
    assert rows(db) == [first, ({"a": 1}, None), (None, None)] * 2


@pytest.mark.thorough
def test_a_new_field_keeps_its_digits(db, save):
    db.sql("CREATE TABLE t (s STRUCT(x INT))")
    db.load("t", save(f'{{"s": {{"X": 1, "y": {LONG}}}}}', "a.jsonl"), add_columns=True)
    assert rows(db) == [({"x": 1, "y": LONG},)]


@pytest.mark.thorough
def test_variants_and_unions_round_no_number(db, save):
    db.sql("CREATE TABLE t (v VARIANT, u UNION(n DECIMAL(9, 1), s TEXT))")
    with pytest.raises(skipstone.DataError, match=r"line 2.*cannot hold"):
        db.load("t", save('{"u": {"n": 1.5}}\n{"u": {"n": 1.55}}', "a.jsonl"))
    db.sql("CREATE TABLE lists (u UNION(l INT[], s TEXT))")
    with pytest.raises(skipstone.DataError, match=r"line 1.*cannot hold"):
        db.load("lists", save('{"u": {"l": [1.5]}}', "a.jsonl"))
    with pytest.raises(skipstone.DataError, match="would round"):
        db.load("t", save(f'{{"v": [{LONG}]}}', "a.jsonl"))


@pytest.mark.thorough
def test_a_list_that_mixes_objects_with_other_values(db, save):
    db.sql("CREATE TABLE t (s STRUCT(a INT)[])")
    with pytest.raises(skipstone.DataError, match=r"line 1.*not an object"):
        db.load("t", save('{"s": [{"a": 1}, 2]}', "a.jsonl"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "text", ['[{"a":1},\n', '[{"a":1},\n]', '[{"a":1}', '[{"a":[1]', '{"a":1}\n{"a":1']
)
def test_a_cut_off_file(db, save, pack, text):
    with pytest.raises(skipstone.DataError, match=r"a\.json"):
        db.load("t", save(pack(text.encode()), "a.json"))


@pytest.mark.thorough
def test_too_many_keys(db, save):
    wide = {f"k{i}": 1 if i % 2 else "a" for i in range(6000)}
    for text in (
        "".join(f'{{"k{i}":1}}\n' for i in range(10_001)),
        json.dumps({"a": wide, "b": wide}),
    ):
        with pytest.raises(skipstone.NotSupportedError, match="too many different keys"):
            db.load("t", save(text, "a.jsonl"))


@pytest.mark.thorough
def test_keys_that_are_data_make_a_map(db, save):
    db.load("t", save("".join(f'{{"m":{{"k{i}":{i}}}}}\n' for i in range(12_000)), "a.jsonl"))
    assert rows(db) == [({f"k{i}": i},) for i in range(12_000)]


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress])
def test_an_overlong_line(db, save, name, pack):
    text = b'{"a": "x"}\n{"a": "' + b"x" * (70 << 20)
    with pytest.raises(skipstone.DataError, match=r"line 2: .* longer than 16 MB"):
        db.load("t", save(pack(text, 1), name))


@pytest.mark.parametrize("options", ["", "(ARRAY)", "(FORMAT json, COMPRESSION gzip)", None])
@pytest.mark.thorough
def test_what_is_written_loads_back(db, tmp_path, options):
    db.sql("CREATE TABLE t (j JSON, s STRUCT(l JSON[], m MAP(TEXT, JSON)), row TEXT)")
    db.sql("CREATE TABLE back AS FROM t")
    db.sql(
        "INSERT INTO t VALUES ($1, {l: [$1, NULL], m: MAP {'': $1, 'a': '1', 'A': '2'}}, $2),"
        "(NULL, NULL, NULL)",
        [f'{{"a":[{LONG},1.50],"A":"1.50"}}', 'a,"b"\n'],
    )
    path = tmp_path / "t.json"
    if options is None:
        db.sql("FROM t").to_file(path, "json")
    else:
        db.sql(f"COPY t TO ? {options}", [str(path)])
    db.load("back", path)
    assert rows(db, "FROM back") == rows(db)


USUAL = '{"n": 1, "x": 0.5, "é": "a", "s": {"b": true, "l": [{"k": 1}]}}\n'
ODD_ROWS = [
    '{"n": 1, "n": 2}',
    '{"n": 1, "N": 2}',
    '{"N": 2, "\\u00e9": "b"}',
    '{"x": 1, "n": 2}',
    '{"n": 1.5}',
    '{"n": "many"}',
    '{"n": 9223372036854775808}',
    f'{{"x": {LONG}}}',
    '{"x": 1e400}',
    '{"x": 9007199254740993}',
    '{"new": 1}',
    '{"s": {"b": true, "b": false}}',
    '{"s": {"l": [{"k": 1}, {"k": 1, "k": 2}]}}',
    '{"s": {"l": [{"k": 12345678901234567890123}]}}',
    '{"s": {"l": [1]}}',
    '{"s": {"": 1}}',
    '{"s": []}',
    "[1]",
    "null",
]


@pytest.mark.parametrize(
    "first",
    [USUAL, pytest.param(USUAL.replace("0.5", "0.30000000000000004"), marks=pytest.mark.thorough)],
)
@pytest.mark.parametrize("exists", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_an_odd_row_counts_the_same_after_many_usual_ones(db, save, first, exists):
    def outcome(text):
        db.sql("DROP TABLE IF EXISTS t")
        if exists:
            db.load("t", save(USUAL, "a.jsonl"))
        try:
            db.load("t", save(text, "a.jsonl"))
        except skipstone.Error as error:
            return re.sub(r"(line|row) \d+", "", str(error))
        result = db.sql("FROM t")
        return result.columns, result.types, result.fetchall()[-2:]

    for odd in ODD_ROWS:
        assert outcome(first + USUAL * 1100 + odd) == outcome(first + USUAL + odd), odd


def test_rare_keys_after_many_usual_rows_do_not_make_a_map(db, save):
    late = "".join(f'{{"s": {{"a": 1, "k{at}": 2}}}}\n' for at in range(3))
    db.load("t", save('{"s": {"a": 1}}\n' * 3000 + late, "a.jsonl"))
    assert db.sql("FROM t").types == ["STRUCT(a BIGINT, k0 BIGINT, k1 BIGINT, k2 BIGINT)"]


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_compressed_file_with_an_unclosed_quote_is_not_unpacked_whole(db, save, name):
    filler = bz2.compress(b"}]\n" * (1 << 20), 1)
    # Its damaged end would be reported, if it were reached.
    packed = bz2.compress(b'{"a": "\\\\\\""}\n{"a": "') + filler * 8 + filler[:-9]
    with pytest.raises(skipstone.DataError, match=r"line 2: .*never closed"):
        db.load("t", save(packed, name))


def test_an_object_that_is_mostly_null_is_a_struct(db, save):
    refund = {"cents": 250, "reason": "late"}
    lines = (json.dumps({"refund": None if at % 20 else refund}) for at in range(2000))
    db.load("t", save("\n".join(lines), "a.jsonl"))
    assert rows(db, "SELECT count(*) FROM t WHERE refund.reason = 'late'") == [(100,)]


def test_floats_of_full_precision(db, save):
    vectors = [[0.1 + 0.2, 1 / 3, None], [1e-5 / 3, 2, -5e-300]]
    text = "\n".join(json.dumps({"s": 'é"', "v": each}) for each in vectors)
    db.load("t", path := save(text, "a.jsonl"))
    db.load("t", path)
    assert rows(db, "SELECT v FROM t") == [(each,) for each in vectors * 2]
    for inexact in (LONG, "9007199254740993", "1e400"):
        path = save(text.replace("2, ", f"{inexact}, "), "a.jsonl")
        assert inexact in rows(db, f"SELECT v FROM '{path}'")[1][0]
        if inexact != LONG:  # a column of floats rounds fractions
            with pytest.raises(skipstone.DataError, match=r"line 2.*cannot hold"):
                db.load("t", path)


def test_no_number_in_a_list_overflows_or_loses_units(db, save):
    assert rows(db, f"""FROM '{save('{"v":[0.5,1e400]}', "a.jsonl")}'""") == [("[0.5,1e400]",)]
    db.sql("CREATE TABLE t (v FLOAT[2])")
    with pytest.raises(skipstone.DataError, match="cannot hold"):
        db.load("t", save('{"v":[0.5,16777217]}', "a.jsonl"))


@pytest.mark.parametrize("type_", ["DOUBLE", "DECIMAL(9, 3)"])
def test_a_decimal_separator_does_not_apply_to_json_numbers(db, save, type_):
    db.sql(f"CREATE TABLE t (v {type_})")
    db.load("t", save('{"v": 1.234}\n{"v": "2,5"}\n', "a.json"), decimal_separator=",")
    assert db.sql("SELECT v::DOUBLE FROM t").fetchall() == [(1.234,), (2.5,)]
    db.load("new", save('{"v": 1.234}\n{"v": "3"}\n', "a.json"), decimal_separator=",")
    assert db.sql("FROM new").fetchall() == [(1.234,), (3,)]

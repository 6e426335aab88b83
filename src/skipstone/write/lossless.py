"""Tests that a cast to a column's type changes no value. SQL's own casts round and cut."""

from skipstone.model.definitions import Column
from skipstone.model.keys import Family, key_space
from skipstone.model.names import fold
from skipstone.model.types import VARCHAR, SqlType
from skipstone.sql.quoting import literal, with_parts

_TAKEN_APART = ("list", "array", "struct")
_FLOATS = {"float", "double"}
# DuckDB reads 01/02/24 as a day of the year 1.
_FROM_THE_YEAR = "(?i)[0-9]{4,}[-/ ].*|-?infinity"
_WITH_AN_OFFSET = r".*:[0-9.]+ ?([+-][0:]*[1-9][0-9:]*|[A-Za-z]+/.*)"
_FINER_THAN_MICROSECONDS = ".*[.][0-9]{6}0*[1-9].*"
_CLOCK = "[0-9]{1,2}:[0-9]{2}(:[0-9]{2}([.][0-9]{1,%d}0*)?)?"


def cast_unchanged(value: str, type_: SqlType, column: Column) -> str:
    """The value in the column's type, or an error that names both."""
    if type_.text == "JSON" and column.type.has_structs:
        type_ = _of_texts(column.type)
        value = f"CAST({_with_field_names(value, column.type)} AS {type_.text})"
    if (same := _test(value, type_, column.type)) is None:
        return value
    cast, failure = f"TRY_CAST({value} AS {column.type.text})", complaint(value, type_, column)
    return f"CASE WHEN {value} IS NULL OR {same} THEN {cast} ELSE error({failure}) END"


def fits(value: str, type_: SqlType, target: SqlType) -> str:
    """Whether `cast_unchanged`, and then a cast, would take the value. It is never NULL."""
    same = _test(value, type_, target) or f"TRY_CAST({value} AS {target.text}) IS NOT NULL"
    return f"coalesce({value} IS NULL OR {same}, false)"


def complaint(value: str, type_: SqlType, column: Column) -> str:
    """The SQL of a sentence."""
    target = column.type
    hint = " A date of another form needs its date_format or timestamp_format." * (
        type_.id == "varchar" and target.id.startswith(("date", "timestamp"))
    )
    before = literal(f'Column "{column.name}" is {target.text}, which cannot hold the value \'')
    return f"{before} || left(CAST({value} AS VARCHAR), 200) || {literal(chr(39) + '.' + hint)}"


def _test(value: str, type_: SqlType, target: SqlType) -> str | None:
    if type_ == target or type_.id == "null" or target.id in ("varchar", "variant"):
        return None
    cast = f"TRY_CAST({value} AS {target.text})"
    if type_.id == "varchar" and target.id in _TAKEN_APART:
        texts = _of_texts(target)
        parts = f"TRY_CAST({value} AS {texts.text})"
        return f"({cast} IS NOT NULL AND {fits(parts, texts, target)})"
    if type_.id == "varchar":
        return _same_text(value, cast, target)
    item = f"item_{type_.depth}"
    if type_.id in ("list", "array") and target.id in ("list", "array"):
        each = fits(item, type_.children[0][1], target.children[0][1])
        all_fit = f"coalesce(list_bool_and(list_transform({value}, lambda {item}: {each})), true)"
        return f"({cast} IS NOT NULL AND {all_fit})"
    if type_.id == target.id == "struct":
        wanted, tests = {fold(name): child for name, child in target.children}, []
        for at, (name, child) in enumerate(type_.children, 1):
            part, kept = f"struct_extract_at({value}, {at})", wanted.get(fold(name))
            tests.append(fits(part, child, kept) if kept else f"{part} IS NULL")
        return f"({' AND '.join([f'{cast} IS NOT NULL', *tests])})"
    return _same(value, cast, type_, target)


def _with_field_names(json: str, type_: SqlType) -> str:
    """Return the JSON with a key for each of the type's fields, spelled as the field is.

    DuckDB's CAST from JSON needs exactly these keys, and its TRY_CAST drops the values of others.
    """
    if type_.id == "union" or not type_.has_structs:
        return json
    item = f"json_{type_.depth}"
    if type_.id in ("list", "array"):
        each = _with_field_names(item, type_.children[0][1])
        items = f"list_transform(TRY_CAST({json} AS JSON[]), lambda {item}: {each})"
        return f"coalesce(to_json({items}), {json})"
    key, value = f"{item}['key']", f"{item}['value']"
    entries = f"map_entries(TRY_CAST({json} AS MAP(VARCHAR, JSON)))"
    if type_.id == "map":
        entry = f"{{'key': {key}, 'value': {_with_field_names(value, type_.children[1][1])}}}"
        found = f"map_from_entries(list_transform({entries}, lambda {item}: {entry}))"
    else:
        entry, nulls = "CASE", []
        for name, child in type_.children:
            field = f"{{'key': {literal(name)}, 'value': {_with_field_names(value, child)}}}"
            entry += f" WHEN lower({key}) = lower({literal(name)}) THEN {field}"
            nulls.append(f"{literal(name)}: CAST(NULL AS JSON)")
        entries = f"list_filter({entries}, lambda {item}: {value} IS NOT NULL)"
        entries = f"list_transform({entries}, lambda {item}: {entry} ELSE {item} END)"
        found = f"map_concat(MAP {{{', '.join(nulls)}}}, map_from_entries({entries}))"
    return f"CASE WHEN json_type({json}) = 'OBJECT' THEN to_json({found}) ELSE {json} END"


def _of_texts(type_: SqlType) -> SqlType:
    """The same lists and structs, but of text."""
    if type_.id not in _TAKEN_APART:
        return type_ if type_.children or type_.text == "JSON" else VARCHAR
    parts = tuple((name, _of_texts(child)) for name, child in type_.children)
    text = with_parts(type_, [each.text for _, each in parts])
    return SqlType("struct" if type_.id == "struct" else "list", text, parts)


def _same(value: str, cast: str, source: SqlType, target: SqlType) -> str | None:
    """The value survives the way back. A float column may round a fraction: that is its nature."""
    if "json" in source.text.lower() or source.id == "variant":
        return None
    rounds = _FLOATS & {part.id for part in target.walk()}
    if rounds and {"double", "decimal"} & {part.id for part in source.walk()}:
        return f"{cast} IS NOT NULL"
    return f"TRY_CAST({cast} AS {source.text}) IS NOT DISTINCT FROM {value}"


def _same_text(text: str, cast: str, target: SqlType) -> str | None:
    def matches(pattern: str) -> str:
        return f"regexp_full_match({text}, {literal(pattern)})"

    space = key_space(target)
    if space is None:
        return None
    if space.family is Family.NUMBER:
        plain = matches(f"[^.eE]*([.][0-9]{{0,{space.scale}}}0*)?")
        same = f"{plain} OR ({matches('.*[eE].*')} AND TRY_CAST({text} AS DOUBLE) = {cast})"
    elif space.family is Family.FLOAT:
        whole = f"TRY_CAST({cast} AS HUGEINT) = TRY_CAST({text} AS HUGEINT)"
        same = f"length({text}) < 8 OR NOT {matches('[+-]?[0-9]+')} OR {whole}"
    elif space.family in (Family.MOMENT, Family.INSTANT):
        same = matches(_FROM_THE_YEAR)
        if space.family is Family.MOMENT:
            finest = f"TRY_CAST({text} AS TIMESTAMP_NS)"
            kept = f"coalesce({finest} = TRY_CAST({cast} AS TIMESTAMP_NS), true)"
            same += f" AND (length({text}) <= 10 OR (NOT {matches(_WITH_AN_OFFSET)} AND {kept}))"
        else:
            same += f" AND NOT {matches(_FINER_THAN_MICROSECONDS)}"
    elif space.family is Family.TIME:
        same = matches(_CLOCK % (6 if target.id == "time" else 9))
    else:
        same = "true"
    return f"({cast} IS NOT NULL AND ({same}))"

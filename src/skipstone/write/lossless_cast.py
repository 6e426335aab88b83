"""Writes SQL for whether a value fits a column: whether the cast changes no part of it.

Every way of writing rows uses this, except SQL statements, whose casts round and cut. For example,
6.0 and '6' fit an INTEGER, and 6.75 does not. The rule holds at any depth of a nested value, but a
FLOAT or DOUBLE may round a fraction. A `value` argument is always an SQL expression, and not data.
"""

from skipstone.common.identifiers import fold_case
from skipstone.model.schema.definitions import Column
from skipstone.model.values.sort_keys import TypeFamily, decimal_size, sort_key_codec
from skipstone.model.values.types import DOUBLE, DOUBLE_DIGITS, EXACT_POWERS, VARCHAR, SqlType
from skipstone.sql.codegen.json_numbers import survives_parsing, with_numbers_quoted
from skipstone.sql.codegen.storage_encoding import map_children
from skipstone.sql.quoting import identifier, literal, with_child_types
from skipstone.write.time_texts import exact_time, is_temporal

_LISTS = ("list", "array")
_TAKEN_APART = (*_LISTS, "struct", "map")
_FLOATS = {"float", "double"}
_JSON = SqlType("varchar", "JSON")
_WITHOUT_ZONE = {
    "timestamp with time zone": SqlType("timestamp", "TIMESTAMP"),
    "timestamptz_ns": SqlType("timestamp_ns", "TIMESTAMP_NS"),
}
_ENCODED_VARIANT = [("metadata", "blob"), ("value", "blob")]


def cast_unchanged(value: str, type_: SqlType, column: Column, place: str = "") -> str:
    """Return SQL for the value, ready for a cast to the column's type.

    When it runs, the SQL raises an error for a value which that cast would change. `place`
    is SQL for a text that the error starts with.
    """
    target = column.type
    if target.id == "variant" and [(n, t.id) for n, t in type_.children] == _ENCODED_VARIANT:
        return f"variant_bytes_to_variant({value}['metadata'] || {value}['value'])"  # from Polars
    if (same := _test(value, type_, target)) is None:
        return value
    cast, failure = _cast(value, type_, target), misfit_message(value, type_, column)
    if place:
        failure = f"{place} || {failure}"
    if type_ == VARCHAR and is_temporal(target):  # the cast is its own test, and need run only once
        return f"coalesce({cast}, CASE WHEN {value} IS NOT NULL THEN error({failure}) END)"
    return f"CASE WHEN {value} IS NULL THEN NULL WHEN {same} THEN {cast} ELSE error({failure}) END"


def fits(value: str, type_: SqlType, target: SqlType) -> str:
    """Return SQL, never NULL, for whether `cast_unchanged` and then a cast would take the value."""
    same = _test(value, type_, target) or f"TRY_CAST({value} AS {target.text}) IS NOT NULL"
    return f"coalesce({value} IS NULL OR {same}, false)"


def misfit_message(value: str, type_: SqlType, column: Column) -> str:
    """Return SQL for the message that a column cannot hold the value."""
    target, hint = column.type, ""
    if type_.id == "varchar" and target.id.startswith(("date", "timestamp")):
        hint = " A date of another form needs its date_format or timestamp_format."
    elif _has_new_field(type_, target):
        hint = " To add its other fields, give add_columns."
    before = literal(f'Column "{column.name}" is {target.text}, which cannot hold the value \'')
    return f"{before} || left(CAST({value} AS VARCHAR), 200) || {literal(chr(39) + '.' + hint)}"


def part_targets(type_: SqlType, target: SqlType) -> list[SqlType | None]:
    """Return the type that a cast gives to each child of `type_`, or None for one it drops."""
    if type_.id == target.id and type_.id in ("struct", "union"):
        wanted = {fold_case(name): child for name, child in target.children}
        return [wanted.get(fold_case(name)) for name, _ in type_.children]
    if (type_.id in _LISTS and target.id in _LISTS) or type_.id == target.id == "map":
        return [child for _, child in target.children]
    if (type_.id, target.id) == ("struct", "map"):
        return [target.children[1][1]] * len(type_.children)
    return [target] * len(type_.children) if target.id == "variant" else []


def lacks_zone(type_: SqlType) -> bool:
    """Whether the type is a date or a timestamp without a zone. A text's zone must then be UTC."""
    return type_.id.startswith(("date", "timestamp")) and type_.id not in _WITHOUT_ZONE


def _has_new_field(type_: SqlType, target: SqlType) -> bool:
    pairs = zip(type_.children, part_targets(type_, target), strict=False)
    return any(kept is None or _has_new_field(child, kept) for (_, child), kept in pairs)


def _normalized(value: str, type_: SqlType, target: SqlType) -> tuple[str, SqlType]:
    """Return a value in the form in which it is tested and cast.

    A text, ENUM, JSON or VARIANT becomes texts in the target's shape. A zoned time that is to lose
    its zone becomes UTC's clock, as a text that ends in Z does, whatever the session's zone.
    """
    if type_ == target or target.id in ("varchar", "variant"):
        return value, type_
    if type_.id in _WITHOUT_ZONE and lacks_zone(target):
        return f"timezone('UTC', {value})", _WITHOUT_ZONE[type_.id]
    if (type_.id, target.id) == ("float", "decimal"):  # its digits are those that it prints
        return f"CAST(CAST({value} AS VARCHAR) AS DOUBLE)", DOUBLE
    if target.id == "union" and type_ != _JSON:
        return value, type_
    if type_.id in ("variant", "enum"):
        type_ = _JSON if target.children and type_.id == "variant" else VARCHAR
        value = f"CAST({value} AS {type_.text})"
    if type_ == _JSON and not _has_json(target):
        value = with_numbers_quoted(value)
    if type_.id == "varchar" and target.id in (*_TAKEN_APART, "union"):
        value = _with_field_names(value, target) if type_ == _JSON else value
        texts = _of_texts(target, is_json=type_ == _JSON)
        if type_ == _JSON and target.has_structs:  # TRY_CAST would drop the keys that are no fields
            return f"TRY(CAST({value} AS {texts.text}))", texts
        return f"TRY_CAST({value} AS {texts.text})", texts
    return (f"({value} ->> '$')", VARCHAR) if type_ == _JSON else (value, type_)


def _cast(value: str, type_: SqlType, target: SqlType) -> str:
    """Return SQL for the value in the target type. It is right only for a value that fits."""
    given, (value, type_) = (value, type_), _normalized(value, type_, target)
    if type_.id == "varchar" and is_temporal(target):
        return exact_time(value, target)
    if type_.id == "double" and _is_wide_decimal(target):
        # As it is printed. The cast would fill the digits beyond a DOUBLE's with noise.
        direct, printed = (f"TRY_CAST({v} AS {target.text})" for v in (value, f"{value}::VARCHAR"))
        return f"CASE WHEN {_is_short(value, target)} THEN {direct} ELSE {printed} END"
    if type_.id == "blob" and target.id == "varchar":  # the cast would write escapes such as \xC3
        return f"TRY_CAST(TRY(decode({value})) AS {target.text})"
    targets, parts = part_targets(type_, target), {part.id for part in type_.walk()}
    if not any(
        is_temporal(t)
        or (t.id == "decimal" and parts & _FLOATS)
        or (t.id == "varchar" and "blob" in parts)
        for t in target.walk()
    ):
        value = given[0] if given[1] == VARCHAR else value
    elif targets and type_.id == "union" and type_ != target:
        members = (
            f"WHEN {literal(name)} THEN TRY_CAST(union_value({identifier(name)} := "
            f"{_cast(f'union_extract({value}, {literal(name)})', member, t)}) AS {target.text})"
            for (name, member), t in zip(type_.children, targets, strict=True)
            if t
        )
        value = (
            f"CASE CAST(union_tag({value}) AS VARCHAR) WHEN NULL THEN NULL {' '.join(members)} END"
        )
    elif targets and type_ != target:
        in_turn = iter(targets)
        value = map_children(
            value, type_, lambda part, its: _cast(part, its, t) if (t := next(in_turn)) else part
        )
    return f"TRY_CAST({value} AS {target.text})"


def _is_short(double: str, decimal: SqlType) -> str:
    """Return SQL for whether a DOUBLE has all the digits that it would have in this type."""
    scale = decimal_size(decimal.text)[1]
    return f"abs({double}) < 1e{DOUBLE_DIGITS - scale}" if scale <= EXACT_POWERS else "false"


def _test(value: str, type_: SqlType, target: SqlType) -> str | None:
    """Return SQL for whether a value that is not NULL fits. None if a plain cast can tell."""
    if type_.id == "blob" and target.id == "varchar":
        return f"{_cast(value, type_, target)} IS NOT NULL"
    if type_ == target or type_.id == "null" or target.id == "varchar":
        return None
    if target.id == "variant":
        return _same_in_variant(value, type_, target)
    if (type_.text, target.id) == ("DECIMAL(38,0)", "hugeint"):
        return "true"  # Arrow's form of a HUGEINT, which may have a 39th digit
    given, cast = value, _cast(value, type_, target)
    is_json, (value, type_) = type_ == _JSON, _normalized(value, type_, target)
    if targets := part_targets(type_, target):
        same = " AND ".join([f"{cast} IS NOT NULL", *_part_tests(value, type_, targets)])
    elif target.id == "union":
        same = _same_member(value, cast, type_, target)
    elif type_.id == "varchar":
        same = _same_text(value, cast, target)
    else:
        same = _same(value, cast, type_, target)
    if is_json and _has_json(target):  # whose numbers are parsed, since they cannot be quoted
        same += f" AND {survives_parsing(given)}"
    return f"(json_type({given}) = 'NULL' OR {same})" if is_json else f"({same})"


def _same_in_variant(value: str, type_: SqlType, variant: SqlType) -> str | None:
    """Return the test for a VARIANT, which keeps every value but JSON's long numbers."""
    if type_ == _JSON:
        return survives_parsing(value)
    if _JSON not in type_.walk():
        return None
    return f"({' AND '.join(_part_tests(value, type_, part_targets(type_, variant)))})"


def _has_json(type_: SqlType) -> bool:
    return any(part == _JSON or part.id == "variant" for part in type_.walk())


def _is_wide_decimal(type_: SqlType) -> bool:
    return type_.id == "decimal" and decimal_size(type_.text)[0] > DOUBLE_DIGITS


def _part_tests(value: str, type_: SqlType, targets: list[SqlType | None]) -> list[str]:
    tests, item = [], f"item_{type_.depth}"
    for at, ((name, child), target) in enumerate(zip(type_.children, targets, strict=True)):
        if type_.id in ("struct", "tuple", "union"):
            part = f"struct_extract_at({value}, {at + 1})"
            part = f"union_extract({value}, {literal(name)})" if type_.id == "union" else part
            tests.append(fits(part, child, target) if target else f"{part} IS NULL")
        elif target:
            items = f"{('map_keys', 'map_values')[at]}({value})" if type_.id == "map" else value
            each = f"list_transform({items}, lambda {item}: {fits(item, child, target)})"
            tests.append(f"coalesce(list_bool_and({each}), true)")
    return tests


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


def _of_texts(type_: SqlType, is_json: bool) -> SqlType:
    """Return the same lists, structs and maps, but of text.

    A union is taken apart only for JSON, since only JSON names its member.
    """
    if is_json and type_.id == "variant":
        return _JSON
    if type_.id not in _TAKEN_APART and not (is_json and type_.id == "union"):
        return type_ if type_.children or type_ == _JSON else VARCHAR
    parts = tuple((name, _of_texts(child, is_json)) for name, child in type_.children)
    text = with_child_types(type_, [each.text for _, each in parts])
    return SqlType("list" if type_.id == "array" else type_.id, text, parts)


def _same_member(value: str, cast: str, source: SqlType, union: SqlType) -> str:
    """Return SQL for whether the value fits the member that the cast has chosen."""
    tests = []
    for name, member in union.children:
        is_alike = part_targets(source, member) or not (source.children or member.children)
        shares_a_field = source.id != "struct" or any(part_targets(source, member))
        same = fits(value, source, member) if is_alike and shares_a_field else "true"
        tests.append(f"WHEN {literal(name)} THEN {same}")
    return f"CASE CAST(union_tag({cast}) AS VARCHAR) {' '.join(tests)} ELSE false END"


def _same(value: str, cast: str, source: SqlType, target: SqlType) -> str:
    """Return SQL for whether the value survives a cast there and back.

    A FLOAT or DOUBLE column may round a fraction: that is its nature.
    """
    rounds = _FLOATS & {part.id for part in target.walk()}
    if source.id == "decimal" and rounds and not decimal_size(source.text)[1]:
        return f"TRY_CAST({cast} AS HUGEINT) = CAST({value} AS HUGEINT)"  # it has no fraction
    if source.id == "double" and _is_wide_decimal(target):
        printed = f"CAST(CAST({cast} AS VARCHAR) AS DOUBLE)"
        return f"CASE WHEN {_is_short(value, target)} THEN {cast} ELSE {printed} END = {value}"
    if rounds and {"double", "decimal"} & {part.id for part in source.walk()}:
        return f"{cast} IS NOT NULL"
    return f"TRY_CAST({cast} AS {source.text}) IS NOT DISTINCT FROM {value}"


def _same_text(text: str, cast: str, target: SqlType) -> str:
    """Return SQL for whether the cast has kept all that a text says."""

    def matches(pattern: str) -> str:
        return f"regexp_full_match({text}, {literal(pattern)})"

    space = sort_key_codec(target)
    if space and space.family is TypeFamily.NUMBER:
        plain = matches(f"[^.eE]*([.][0-9]{{0,{space.scale}}}0*)?")
        same = f"{plain} OR ({matches('.*[eE].*')} AND TRY_CAST({text} AS DOUBLE) = {cast})"
    elif space and space.family is TypeFamily.FLOAT:
        whole = f"TRY_CAST({cast} AS HUGEINT) = TRY_CAST({text} AS HUGEINT)"
        # Even a FLOAT holds every whole number of up to 7 digits.
        same = f"length({text}) < 8 OR NOT {matches('[+-]?[0-9]+')} OR {whole}"
        return f"({same}) AND (isfinite({cast}) OR ({matches('[^0-9]*')} AND {cast} IS NOT NULL))"
    elif target.id == "bignum":
        same = matches("[^.eE]*([.]0*)?")
    else:
        return f"{cast} IS NOT NULL"
    return f"{cast} IS NOT NULL AND ({same})"

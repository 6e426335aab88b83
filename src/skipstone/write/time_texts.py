"""Casts texts to dates, times and durations, only where nothing of the text is lost.

DuckDB's casts ignore what they do not understand: `09:15 PM` becomes 09:15, and a zone's name or a
seventh digit is dropped. So a text is cast only if all of it matches its type's pattern, either as
it is, or once AM/PM and a space before the offset are rewritten. A `text` argument is SQL.
"""

from skipstone.model.values.types import SqlType
from skipstone.sql.quoting import literal

# The year comes first and in full: DuckDB reads 01/02/24 as a day of the year 1.
_DAY = r"[0-9]{4,}[-/ ][0-9]{1,2}[-/ ][0-9]{1,2}( \(BC\))?"
_OFFSET = "[+-][0-9]{1,2}(:?[0-9]{2}){0,2}"
_UTC = "Z| (UTC|GMT)|[+-]00(:?00)?"
# Other abbreviations are ambiguous: DuckDB takes BST for Bangladesh, and shifts PST in summer.
_ZONE = f"Z|( UTC| GMT)?({_OFFSET})?| [EMH]ST| [A-Z]+/[A-Z0-9_/+-]+"
_TWELVE_HOURS = r"(?i)^([^:]*[ T])?(0?[1-9]|1[0-2])(:[0-9:.]+) ?([AP])M((\s.*)?)$"


def _fraction(digits: int) -> str:
    return f"([.][0-9]{{0,{digits}}}0*)?"


def _clock(digits: int, hours: str = "[0-9]{1,2}") -> str:
    return f"{hours}:[0-9]{{1,2}}(:[0-9]{{1,2}}{_fraction(digits)})?"


def _timestamp(clock: str, zone: str) -> str:
    return f"{_DAY}(( +|T){clock}({zone})?)?|-?infinity"


_AMOUNT = (
    f"-?[0-9]+( *[a-z]+|{_fraction(6)} *(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?"
    f"|w|weeks?)|{_fraction(3)} *(ms|msecs?|milliseconds?)|[.](0|25|5|75)0* *(y|yrs?|years?))"
)
_PATTERNS = {
    "date": _timestamp("00?:00(:00([.]0*)?)?", _UTC),
    "timestamp_s": _timestamp(_clock(0), _UTC),
    "timestamp_ms": _timestamp(_clock(3), _UTC),
    "timestamp": _timestamp(_clock(6), _UTC),
    "timestamp_ns": _timestamp(_clock(9), _UTC),
    "timestamp with time zone": _timestamp(_clock(6), _ZONE),
    "timestamptz_ns": _timestamp(_clock(9), _ZONE),
    "time": _clock(6),
    "time_ns": _clock(9),
    "time with time zone": f"{_clock(6)}(Z|{_OFFSET})?",
    "interval": f"(@ *)?({_AMOUNT} *)*({_AMOUNT}( ago)?|{_clock(6, '-?[0-9]+')})",
}


def is_temporal(type_: SqlType) -> bool:
    return type_.id in _PATTERNS


def exact_time(text: str, target: SqlType) -> str:
    """Return SQL for the text as a value of the type, or NULL if any of it would be lost."""
    pattern = literal(rf"(?i)\s*({_PATTERNS[target.id]})\s*")

    def when(spelling: str) -> str:
        cast = f"TRY_CAST({spelling} AS {target.text})"
        return f"WHEN regexp_full_match({spelling}, {pattern}) THEN {cast}"

    if target.id == "interval":
        return f"CASE {when(text)} END"
    return f"CASE {when(text)} {when(with_offset_joined(_in_24_hours(text)))} END"


def with_offset_joined(text: str) -> str:
    """Return SQL for the text with no space before its offset, which DuckDB cannot read."""
    return rf"regexp_replace({text}, '(:[0-9.]+) ([+-][0-9:]+|Z)$', '\1\2')"


def _in_24_hours(text: str) -> str:
    pattern = literal(_TWELVE_HOURS)
    day, hour, minutes, half, zone = (
        f"regexp_extract({text}, {pattern}, {n})" for n in range(1, 6)
    )
    hours = f"TRY_CAST({hour} AS INTEGER) % 12 + CASE WHEN {half} IN ('P', 'p') THEN 12 ELSE 0 END"
    return f"coalesce({day} || CAST({hours} AS VARCHAR) || {minutes} || {zone}, {text})"

"""Variants of TPC-H's queries, with parameters drawn from the ranges of its specification.

The input texts must have the default parameters, with which the specification validates each query.
A variant is made by replacing those in the text.
"""

import datetime as dt
import random
import re
from collections.abc import Callable

_REGIONS = {
    "AFRICA": ("ALGERIA", "ETHIOPIA", "KENYA", "MOROCCO", "MOZAMBIQUE"),
    "AMERICA": ("ARGENTINA", "BRAZIL", "CANADA", "PERU", "UNITED STATES"),
    "ASIA": ("CHINA", "INDIA", "INDONESIA", "JAPAN", "VIETNAM"),
    "EUROPE": ("FRANCE", "GERMANY", "ROMANIA", "RUSSIA", "UNITED KINGDOM"),
    "MIDDLE EAST": ("EGYPT", "IRAN", "IRAQ", "JORDAN", "SAUDI ARABIA"),
}
_NATIONS = [nation for nations in _REGIONS.values() for nation in nations]
_SEGMENTS = "AUTOMOBILE", "BUILDING", "FURNITURE", "HOUSEHOLD", "MACHINERY"
_MODES = "AIR", "FOB", "MAIL", "RAIL", "REG AIR", "SHIP", "TRUCK"
_COLOURS = """
    almond antique aquamarine azure beige bisque black blanched blue blush brown burlywood burnished
    chartreuse chiffon chocolate coral cornflower cornsilk cream cyan dark deep dim dodger drab
    firebrick floral forest frosted gainsboro ghost goldenrod green grey honeydew hot indian ivory
    khaki lace lavender lawn lemon light lime linen magenta maroon medium metallic midnight mint
    misty moccasin navajo navy olive orange orchid pale papaya peach peru pink plum powder puff
    purple red rose rosy royal saddle salmon sandy seashell sienna sky slate smoke snow spring steel
    tan thistle tomato turquoise violet wheat white yellow
""".split()  # noqa: SIM905
_TYPE = (
    ("STANDARD", "SMALL", "MEDIUM", "LARGE", "ECONOMY", "PROMO"),
    ("ANODIZED", "BURNISHED", "PLATED", "POLISHED", "BRUSHED"),
    ("TIN", "NICKEL", "BRASS", "STEEL", "COPPER"),
)
_CONTAINER = (
    ("SM", "LG", "MED", "JUMBO", "WRAP"),
    ("CASE", "BOX", "BAG", "JAR", "PKG", "PACK", "CAN", "DRUM"),
)
_COMMENT = (
    ("special", "pending", "unusual", "express"),
    ("packages", "requests", "accounts", "deposits"),
)


class ParameterDraw(random.Random):
    """A random generator of TPC-H's parameters.

    A method that returns a dict maps each default in the query's text to its replacement.
    """

    def words(self, choices: tuple[tuple[str, ...], ...], between: str = " ") -> str:
        """Return a phrase of one word from each tuple of `choices`."""
        return between.join(map(self.choice, choices))

    def brand(self) -> str:
        return f"Brand#{self.randint(1, 5)}{self.randint(1, 5)}"

    def region(self) -> str:
        return self.choice(list(_REGIONS))

    def year(self) -> dict[str, str]:
        return self.months("1994-01-01", "1995-01-01", range(0, 60, 12), 12)

    def months(self, first: str, end: str, starts: range, length: int) -> dict[str, str]:
        """Replace the dates `first` and `end` by the ends of a period of `length` months.

        The period begins at one of `starts`, which count months from January 1993.
        """
        start = self.choice(starts)
        ends = (f"{1993 + month // 12}-{month % 12 + 1:02}-01" for month in (start, start + length))
        return dict(zip((first, end), ends, strict=True))

    def distinct(self, default: tuple[str, ...], choices: object) -> dict[str, str]:
        """Replace each value in `default` by a different one of `choices`."""
        return dict(zip(default, self.sample(list(choices), len(default)), strict=True))


def _q6(draw: ParameterDraw) -> dict[str, str]:
    discount = draw.randint(2, 9)
    return draw.year() | {
        "0.05": f"{(discount - 1) / 100:.2f}",
        "0.07": f"{(discount + 1) / 100:.2f}",
        "< 24": f"< {draw.randint(24, 25)}",
    }


def _q8(draw: ParameterDraw) -> dict[str, str]:
    region = draw.region()
    nation, type_ = draw.choice(_REGIONS[region]), draw.words(_TYPE)
    return {"AMERICA": region, "BRAZIL": nation, "ECONOMY ANODIZED STEEL": type_}


def _q16(draw: ParameterDraw) -> dict[str, str]:
    return {
        "Brand#45": draw.brand(),
        "MEDIUM POLISHED": draw.words(_TYPE[:2]),
        "49, 14, 23, 45, 19, 3, 36, 9": ", ".join(map(str, draw.sample(range(1, 51), 8))),
    }


def _q19(draw: ParameterDraw) -> dict[str, str]:
    found = {default: draw.brand() for default in ("Brand#12", "Brand#23", "Brand#34")}
    for default, most in ((1, 10), (10, 20), (20, 30)):
        least = draw.randint(default, most)
        found |= {f">= {default} ": f">= {least} ", f"<= {default} +": f"<= {least} +"}
    return found


def _q22(draw: ParameterDraw) -> dict[str, str]:
    default = tuple(f"'{code}'" for code in (13, 31, 23, 29, 30, 18, 17))
    return draw.distinct(default, (f"'{code}'" for code in range(10, 35)))


# By query number: a function that draws a replacement for each of the query's default parameters.
_SUBSTITUTIONS: dict[int, Callable[[ParameterDraw], dict[str, str]]] = {
    1: lambda d: {"1998-09-02": str(dt.date(1998, 12, 1) - dt.timedelta(d.randint(60, 120)))},
    2: lambda d: {
        "= 15": f"= {d.randint(1, 50)}",
        "BRASS": d.choice(_TYPE[2]),
        "EUROPE": d.region(),
    },
    3: lambda d: {"BUILDING": d.choice(_SEGMENTS), "03-15": f"03-{d.randint(1, 31):02}"},
    4: lambda d: d.months("1993-07-01", "1993-10-01", range(58), 3),
    5: lambda d: d.year() | {"ASIA": d.region()},
    6: _q6,
    7: lambda d: d.distinct(("FRANCE", "GERMANY"), _NATIONS),
    8: _q8,
    9: lambda d: {"green": d.choice(_COLOURS)},
    10: lambda d: d.months("1993-10-01", "1994-01-01", range(1, 25), 3),
    11: lambda d: {"GERMANY": d.choice(_NATIONS)},
    12: lambda d: d.year() | d.distinct(("MAIL", "SHIP"), _MODES),
    13: lambda d: {"special%requests": d.words(_COMMENT, "%")},
    14: lambda d: d.months("1995-09-01", "1995-10-01", range(60), 1),
    15: lambda d: d.months("1996-01-01", "1996-04-01", range(58), 3),
    16: _q16,
    17: lambda d: {"Brand#23": d.brand(), "MED BOX": d.words(_CONTAINER)},
    18: lambda d: {"> 300": f"> {d.randint(312, 315)}"},
    19: _q19,
    20: lambda d: d.year() | {"forest": d.choice(_COLOURS), "CANADA": d.choice(_NATIONS)},
    21: lambda d: {"SAUDI ARABIA": d.choice(_NATIONS)},
    22: _q22,
}


def variants(number: int, text: str, count: int) -> list[str]:
    """Return `count` distinct variants of query `number`, or fewer if it has no more."""
    draw, text, found = ParameterDraw(number), " ".join(text.split()), {}
    for _ in range(100 * count):
        substitutions = _SUBSTITUTIONS[number](draw)
        if missing := [default for default in substitutions if default not in text]:
            raise SystemExit(f"Q{number} lacks {missing[0]!r}, its value for validation.")
        found[_substitute(text, substitutions)] = None
    return list(found)[:count]


def _substitute(text: str, substitutions: dict[str, str]) -> str:
    """Make all replacements in one pass, so that a new value is never replaced in its turn."""
    pattern = "|".join(map(re.escape, substitutions))
    return re.sub(pattern, lambda match: substitutions[match[0]], text)

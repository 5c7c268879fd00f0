"""Bring a written answer into one spelling: scale words become digits, and a unit is set apart.

So "1.5 thousand metres" becomes 1500 and the unit "m". Nothing here needs sympy.
"""

import re
import unicodedata
from fractions import Fraction
from typing import Any

FONT = r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|math(?:rm|bf|it|sf)|mbox|fbox|framebox|boxed|emph)"
WRAPPER = re.compile(FONT + r" ?\{((?:[^{}]|\{[^{}]*\})*)\}")
SPELLINGS = {
    r"\\!|\\displaystyle|\\[()]|(?<!\\)\\[\[\]]|(?<!\d)\*\*|\*\*(?!\d)|[`“”]": "",
    r"(?<!\\)\\[ ,;:]|\\q?quad|~": " ",
    r"\{,\}": ",",
    r"\u2212": "-",
    r"\u2019": "'",
    r"²": "^2",
    r"³": "^3",
    r"\\%|\uff05|(?i:(?<![a-z])(?:per ?cent(?:age)?|pct)\b)": "%",
    r"\^ ?\\circ|\^ ?\{\\circ\}|\\degree": "°",
    r"\\[dtc]?frac ?(?:(\d)|\{ ?(-?\d+) ?\}) ?(?:(\d)|\{ ?(\d+) ?\})": r"\\frac{\1\2}{\3\4}",
    r"√ ?(?:\(([^()]*)\)|\{([^{}]*)\}|(\d+(?:\.\d+)?|\w))": r"\\sqrt{\1\2\3}",
    r"[¼-¾⅐-⅞]": lambda sign: r"\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", sign[0]).split("\u2044")),
    r"≤|<=|\\leq?(?:slant)?(?![a-z])": r"\\le ",
    r"≥|>=|\\geq?(?:slant)?(?![a-z])": r"\\ge ",
    r"\\lt(?![a-z])": "<",
    r"\\gt(?![a-z])": ">",
    r"∞": r"\\infty ",
    r"\u00d7": r"\\times ",
    r"·": r"\\cdot ",
    r"\u222a": r"\\cup ",
    r"\s+": " ",
}
SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBERS = {word: n for n, word in enumerate(f"{SMALL} seventeen eighteen nineteen".split())}
NUMBERS |= {word: 10 * n for n, word in enumerate(TENS.split(), 2)}
POWERS = {"ten": 1, "hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
PARTS = {"half": 2, "halve": 2, "third": 3, "fourth": 4, "fifth": 5, "sixth": 6, "seventh": 7, "eighth": 8, "ninth": 9}
SCALES = (
    {word: Fraction(10**n) for word, n in (POWERS | {"grand": 3, "bn": 9}).items()}
    | {word + "th": Fraction(1, 10**n) for word, n in POWERS.items()}
    | {word: Fraction(1, n) for word, n in PARTS.items()}
    | {"dozen": Fraction(12)}
)
NUMBER_WORD = re.compile(rf"^([A-Za-z]+)(?:(?<=ty)[ -]({'|'.join(SMALL.split()[1:10])}))?\b(?! [A-Z])")
DECIMAL = r"\d+(?:,\d{3})*(?:\.\d+)?|\.\d+"
FRACTION = r"(?:\d+ ?)?\\frac\{-?\d+\}\{\d+\}|(?:\d+ )?\d+ ?/ ?\d+"  # maybe after a whole number
SCIENTIFIC = r"[\d.]+[eE][-+]?\d+|[\d.]+ ?(?:\\times|\\cdot|\*) ?10\^\{? ?-?\d+ ?\}?|10\^\{?(?:-\d+|[5-9]|\d\d+)\}?"
SCALED = re.compile(
    rf"(?:(?<![\d.,^/])({FRACTION}|{DECIMAL})|(?<=[\d}})]))"
    rf"[ -]?({'|'.join(SCALES)})s?\b(?!-| ?\d| (?:and )?[a-z]+ty\b)",
    re.I,
)
WORDS_AS_MATH = {
    r"(\d*)\.(\d*) ?\\(?:overline|bar|dot) ?(?:\{(\d+)\}|(\d))": lambda match: _repeating(*match.groups("")),
    r"^(?:\\approx|≈) ?": "",
    r"(?i)^(?:negative|minus) (?=\d)": "-",
    r"^(?:[Hh]alf an?|[Aa] half|[Hh]alf)\b(?! [A-Z])": "0.5",
    rf"(?i)^an? (?=(?:{'|'.join(SCALES)})\b)": "1 ",
    r"(?i)(?<![./\d])(\d+) and (?:a|one)[ -]half\b": r"\1.5",
    r"(?<=\d) ?k\b|(?<=\d)K\b": " thousand",
    r"(?<=[$€£])([\d.,]+) ?[Mm]\b": r"\1 million",
    r"(?<=[$€£])([\d.,]+) ?[Bb]\b": r"\1 billion",
    r"(?<=\d) squared\b": "^2",
    r"(?<=\d) cubed\b": "^3",
    r"(?<![\\A-Za-z])pi\b|π": r"\\pi",
    r"(?:(?<=1)st|(?<=2)nd|(?<=3)rd|(?<=\d)th|(?<=\d)\^\{? ?(?:st|nd|rd|th)(?: ?\})?)(?!\w)": "",
}
SYNONYMS = (
    "mm millimeter millimetre; cm centimeter centimetre; m meter metre; km kilometer kilometre; in inch inches; "
    "ft foot feet; yd yard; mi mile; mg milligram; g gram; kg kilogram kilo; lb pound £; oz ounce; ton tonne; "
    "ml milliliter millilitre; l liter litre; gal gallon; qt quart; tsp teaspoon; tbsp tablespoon; ha hectare; "
    "ms millisecond; s sec second; min minute; h hr hour; day; wk week; mo month; yr year; am; pm; "
    "$ dollar usd; € euro eur; ¥ yen; ₹ rupee; cent ¢; %; ° deg degree; rad radian; celsius; fahrenheit; kelvin; "
    "n newton; j joule; kj kilojoule; w watt; kw kilowatt; kwh; v volt; hz hertz; pa pascal; kpa; atm; mol mole; "
    "cal calorie; kcal; kb kilobyte; mb megabyte; gb gigabyte; tb terabyte; rpm; cc; per /; ^2; ^3"
)
MEASURES = {name: group.split()[0] for group in SYNONYMS.split(";") for name in group.split()}
UNIT_SPELLINGS = {
    r"\^\{(-?\d)\}": r"^\1",
    r"\b(?:square|sq\.?) (\w+)|(\w+) squared": r"\1\2^2",
    r"\b(?:cubic|cu\.?) (\w+)|(\w+) cubed": r"\1\2^3",
    r"\bmph\b": "mi/h",
    r"\bkm?ph\b": "km/h",
    r"\b([ap])\.m\b": r"\1m",
    r"(?:°|degrees?) ?(?:c|celsius)\b": "celsius",
    r"(?:°|degrees?) ?(?:f|fahrenheit)\b": "fahrenheit",
    r"-(?:up|it|in|on)s?\b|\b[tx]-(?=[a-z]{3})": "",
    r"\b(?:an?|each|every) (?=\w)": "per ",
    r"\bin (?=\w)|\b(?:of|the|as|all|total|altogether|each)\b|(?<=\w)-(?=\w)|\\cdot|[().]": " ",
}
UNIT_START = re.compile(r"(?:(?<=[\d})])|(?<=\\pi\b))(?= ?(?:[A-Za-z%°¢$€£]|/ ?[a-z]{2}|\([a-z]{3}))")
# These change a number or take it back, so they are never a unit.
NO_UNIT = re.compile(
    r"and|but|not?|non|nor|never|maybe|perhaps|possibly|probably|either|else|unless|except|wrong|incorrect|false|isn|"
    r"than|least|most|max(?:imum)?|minimum|over|under|above|below|beyond|upward|onward|ish|odd|"
    r"plus|minus|negative|negated|squared|cubed|root|sqrt|power|factorial|divided|multiplied|reciprocal|inverse|"
    r"doubled?|tripled?|quadrupled?|halved|twice|thrice|repeating|recurring|quarter|score|gross|myriad|googol|lac|"
    r"mil+|mill[aeo]\w{0,3}|milliard\w*|\w*illion\w*|mio|thou|permille|ppm|\w+(?:teen|tie|elf|leven)th|"
    r"sin|cos|tan|log|exp|mod|tau|phi|theta|alpha|beta|gamma|lambda|sigma|omega|infinity|"
    r"(?!bay|cab|baby)[abcxyz]+|abcd|uvw|ijk|[^aeiouy]+|.{1,2}|.*[^a-z].*"
)


def plain(text: str) -> str:
    """Without fonts, Markdown, math delimiters and a full stop, and with one spelling for each sign."""
    for _ in range(3):  # wrappers nest
        text = WRAPPER.sub(r" \1 ", text)
    text = _rewrite(text, SPELLINGS)
    text = re.sub(r"(?<!\\)\$([^$]*[^$\\])\$(?!\d)", r"\1", text.replace("$$", "")).replace("\\$", "$")
    return " ".join(text.split()).strip('*" ').rstrip('.。*" ')


def split_unit(text: str) -> tuple[str, list[str]]:
    """The mathematics and its unit: `1.5 thousand metres` gives `1500` and `["m"]`. What is in doubt stays in."""
    value = scale(_rewrite(NUMBER_WORD.sub(_digits, plain(text)), WORDS_AS_MATH))
    unit = []
    if start := UNIT_START.search(value, value.rfind("=") + 1):
        number, tail = value[: start.end()], value[start.end() :]
        letters = re.search(
            "[A-Za-z]", re.sub(r"\\(?:.?frac|sqrt|pi|cdot|times|left|right)", "", number.rpartition("=")[2])
        )
        # One letter is a variable in `2m` and `\frac{1}{2} m`, and a unit in `2 m` and `\frac{1}{2}\text{m}`.
        apart = tail[0] == " " and (number[-1].isdigit() or WRAPPER.search(text))
        variable = not apart and re.match(r" ?[A-Za-z]\b(?!/[a-z]|-[a-z]{3})", tail)
        if not (letters or variable) and (words := _unit(tail)) is not None:
            value, unit = number, words
    money = re.findall("[$€£¥₹]", value)[:1]
    return re.sub("[$€£¥₹]", "", value).strip(), list(dict.fromkeys([MEASURES[sign] for sign in money] + unit))


def scale(text: str) -> str:
    """With scale words multiplied in, exactly: in floats, 1.1 million is not 1100000."""

    def multiply(match: re.Match[str]) -> str:
        written = _as_latex(_value(match[1] or "1") * SCALES[match[2].lower()])
        return written if match[1] else rf" \cdot {written}"

    return SCALED.sub(multiply, SCALED.sub(multiply, text))  # twice for `5 hundred thousand`


def is_finished(text: str) -> bool:
    """Whether it is a number with nothing left to work out: 391, 1/2 and 3e8 are, and 17*23 and 84/2 are not."""
    text = re.sub(r"^(?:[-+]|\\pm) ?|(?<=\d) (?=\d{3}\b(?! ?/))", "", text).replace(":", "/")
    if re.fullmatch(FRACTION, text):
        *_, numerator, denominator = map(int, re.findall(r"\d+", text))
        return denominator > 0 and numerator % denominator > 0
    return bool(re.fullmatch(rf"{DECIMAL}|{SCIENTIFIC}", text))


def _value(number: str) -> Fraction:
    """Of a DECIMAL or a FRACTION."""
    if not re.fullmatch(FRACTION, number):
        return Fraction(number.replace(",", ""))
    *whole, numerator, denominator = map(int, re.findall(r"-?\d+", number))
    return sum(whole) + Fraction(numerator, denominator)


def _repeating(whole: str, decimals: str, period: str, one_digit: str) -> str:
    period = period or one_digit
    value = int(f"0{whole}{decimals}") + Fraction(int(period), 10 ** len(period) - 1)
    return _as_latex(value / 10 ** len(decimals))


def _as_latex(value: Fraction) -> str:
    return str(value) if value.denominator == 1 else rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def units_agree(one: list[str], other: list[str]) -> bool:
    """A unit may be left out, or its noun described further (`clips`, `paper clips`). Nothing is converted."""
    measures = [[word for word in unit if word in MEASURES] for unit in (one, other)]
    return not (one and other) or (measures[0] == measures[1] and ({*one} <= {*other} or {*other} <= {*one}))


def _unit(tail: str) -> list[str] | None:
    glued = re.match("[a-z]+", tail.lower())
    if glued and not {glued[0], glued[0].removesuffix("s")} & {*MEASURES, "mph", "kph"}:
        return None
    if re.match(r" ?(?:[MGHSn]\b|[a-z] [a-z]\b|% ?%)", tail):  # `M` is not `m`, and `m g` is a product
        return None
    tail, unit = re.sub(r"\b([A-Z]{2,})s\b", r"\1es", tail), []  # CDs are no product of variables
    for word in re.findall(r"\w+|\^\d|\S", _rewrite(tail.lower(), UNIT_SPELLINGS)):
        stem = word.removesuffix("s") if len(word) > 2 else word
        if measure := MEASURES.get(word) or MEASURES.get(stem):
            unit.append(measure)
        elif any(form in NUMBERS or form in SCALES or NO_UNIT.fullmatch(form) for form in (word, stem)):
            return None
        else:
            unit.append(re.sub(r"(?:ie|y|e)$", "", stem))  # alike for berry and berries, box and boxes
    return unit


def _digits(match: re.Match[str]) -> str:
    number = NUMBERS.get(match[1].lower())
    return match[0] if number is None else str(number + NUMBERS.get(match[2], 0))


def _rewrite(text: str, rules: dict[str, Any]) -> str:
    for pattern, replacement in rules.items():
        text = re.sub(pattern, replacement, text)
    return text

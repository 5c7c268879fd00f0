"""The grader behind `math_match`. It runs in worker processes.

`grade` finds the final answer in the completion and in the gold, and `same` compares the two. Before math-verify
sees them, `split_unit` turns "1.5 thousand metres" into 1500 and a unit. The file has these three parts, in that order.
"""

import contextlib
import logging
import re
import resource
import unicodedata
from fractions import Fraction
from typing import Any

import psutil
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

from flatgrpo.workers import cpu_limit

# Finding the final answer in a text.

CPU_SECONDS, BYTES = 5, 2**30  # for each completion
NUMBER_WITH_UNIT = re.compile(r"(-?\\?\$?\d[\d,]*(?:\.\d+)?)(?: +[A-Za-z]{2,})+")  # 72 clips
HEADING = re.compile(r"\d+[.)] +\S|.*(?<![\\A-Za-z])[A-Za-z]{2}")  # Markdown's "#### 1. Cost" and "#### Step 2"
SCALE_AFTER = re.compile(r"(?:[ $*]|\\[) ,]|\\text\{){0,6}(hundred|thousand|[a-z]+illion)\b", re.I)  # \boxed{5} million
ANSWER_IS = re.compile(r"\banswer(?: to [^.\n]{1,60}?)? ?(?:(?:is|(?:would|should|must) be)\b:?|[:=])\s*", re.I)
NUMBER = r"(?:\d+(?:[, ]\d{3}(?!\d))*(?:\.\d+)?|\.\d+)"
TERM = (
    r"(?:\$\$[^$]{1,500}\$\$|\\\[(?s:.{1,500}?)\\\]|\\\(.{1,500}?\\\)"
    r"|(?<![\d\\])\$(?:(?![ <])(?:\\\$|[^$\n]){1,500}(?<![ \\(=])| [^$\n]{1,500} )\$(?![\d<])"
    r"|(?<!\w)-?\d{0,9}\\[dt]?frac\{\d+\}\{\d+\}"
    rf"|(?<![\w.\\])[-\u2212]?(?:\\?[$€£¥₹])?-?{NUMBER}(?:(?: ?[-+*/^\u00d7÷] ?|[:,e]| (?=\d+/))\$?{NUMBER}){{0,50}})"
)
MENTION = re.compile(rf"{TERM}(?:(?:, |,? (?:and|or) ){TERM}){{0,20}}")  # "72 or 73" is one answer, and not 72
# What follows a number belongs to it as far as CLAUSE_END. A DOUBT on either side of it leaves no answer.
CLAUSE = re.compile(r"(?:[\w %°¢$€£/^+*\u00d7\\{}'-]|(?<=[ap])\.m|(?<=\bsq)\.){0,100}")
CLAUSE_END = re.compile(
    r" (?:and(?! (?:an?|one|two|three).(?:half|third|quarter|fourth))|so|because|since|as|which|that|"
    r"when|while|if|can|could|would|in|on|at|to|for|from|with|by|of|than|"
    r"after|before|during|over|between|[io]nto|is|are|was|were|will|do|did|has|have|he|she|it|we|they|my|up|\w+n't)\b|'"
)
DOUBT_BEFORE = re.compile(
    r"(?:(?:\b(?:not|cannot|never)|n['\u2019]t)(?: be| equal(?: to)?| exactly)?|"
    r"\b(?:than|at least|at most|up to|n?or|over|"
    r"under|above|below|between|negative|minus|plus|twice|(?:half|root|square|third|power|out) of|"
    r"(?:divided|multiplied) by|sqrt|log|sin|cos|tan)|\d to|"
    r"(?<![-=<>])[<>≤≥≠±√]=?|!=|\\(?:neq?|[lg]eq?|pm|sqrt|times|cdot)|[\w)] ?[-\u2013+*/^\u00d7]|\}(?=\{))[ ({]*$",
    re.I,
)
DOUBT_AFTER = re.compile(
    r"(?:[^.\n]{0,30}?\b(?:or|at (?:least|most)|and (?:up|above|over|more)|is(?: not|n't| wrong| incorrect))\b"
    r"| ?(?:(?:to|out of) \$?\d|[\u2013±<>≤≥]|\(?(?:maybe|perhaps))|, (?:maybe|perhaps)|\(|!\w"
    r"| (?:to the \w*(?:power|th)\b|(?:\(|in |\(in )(?:hundred|thousand|[a-z]+illion)))"
)


def grade_within_limits(case: tuple[str, str, bool]) -> float | None:
    """For a worker process, which ends when its time is up.

    math-verify's own alarm cannot stop arithmetic in C. And it counts wall time: a busy machine fails right answers.
    """
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its alarm is off
    ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
    with contextlib.suppress(ValueError):  # a lower limit holds already
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + BYTES, ceiling))
    try:
        with cpu_limit(CPU_SECONDS):
            return grade(*case)
    except (ArithmeticError, MemoryError, RecursionError, TypeError, ValueError):  # sympy, on numbers it cannot size
        return 0.0


def grade(text: str, answer: str, strict: bool) -> float | None:
    """1 or 0, or None if `answer` is none: empty, N/A, only punctuation, or LaTeX that is cut off."""
    gold = (_marked(answer, wordy=True) or [answer.strip()])[-1]
    if _is_no_answer(gold):
        return None
    verbal = is_words(gold) or bool(choice(gold))
    if marked := _marked(text, wordy=verbal or _is_heading(gold)):
        return float(all(same(gold, guess) for guess in set(marked if strict else marked[-1:])))
    if strict:
        return 0.0
    if text.strip() == gold:
        return 1.0
    parts = re.split(r"</?[a-z_]+>", re.sub(r"(?<!\d)\*\*|\*\*(?!\d)", "", text).replace("<answer>", "\nanswer: "))
    stated = ANSWER_IS.split("\n".join(parts))
    line = stated[-1].strip().partition("\n")[0] if len(stated) > 1 else parts[-1].strip()
    if verbal or plain(line) == plain(gold):
        return float(same(gold, line))
    return float(same(gold, _mentioned(stated)))


def _is_no_answer(gold: str) -> bool:
    braces = re.findall(r"(?<!\\)[{}]", gold)
    if braces.count("{") != braces.count("}") or re.search(r"\\(?:.?frac|sqrt)(?:\{\})*\s*$", gold):
        return True
    return bool(re.fullmatch(r"(?i)n/a|[-?.,;:#_\\{}()\[\]$* ]*", plain(gold)))


def _marked(text: str, wordy: bool) -> list[str]:
    """The `####` lines, then the boxes, which so outrank them. If `wordy`, an answer may look like a heading."""
    boxes = _boxed(text)
    found = re.findall(r"(?<!#)####([^\n#]+)(?=\s*([^\s#]?))", text)
    lines = [(line.strip(), body) for line, body in found if line.strip(" \t\r*.") and "\\boxed" not in line]
    if boxes or not wordy:
        return [line for line, _ in lines if not _is_heading(line)] + boxes
    if answers := [line for line, body in lines if not (body and _is_heading(line))]:
        return answers
    return [line for line, _ in lines[-1:] if not ANSWER_IS.search(text.rpartition(line)[2])]


def _is_heading(line: str) -> bool:
    line = plain(line[:LONGEST])
    if NUMBER_WITH_UNIT.match(line) or re.match(r"-?\.?\d(?!\d*[.)] )|\\frac", split_unit(line)[0]):
        return False
    lettered = CHOICE.fullmatch(line)
    return bool(HEADING.match(line)) and line.lower() not in TRUTHS and not (lettered and line[1] != ".")


def _boxed(text: str) -> list[str]:
    found, end = [], 0
    for mark in re.finditer(r"\\boxed\s*\{", text):
        if mark.start() >= end:
            depth, end = 1, mark.end()
            while depth and end < len(text):
                depth += {"{": 1, "}": -1}.get(text[end], 0)
                end += 1
            if depth == 0:
                scale = SCALE_AFTER.match(text, end)
                found.append(text[mark.end() : end - 1].strip() + (f" {scale[1]}" if scale else ""))
    return found


def _mentioned(stated: list[str]) -> str:
    """The number after "the answer is", or else the last one, with the words that belong to it. Empty if in doubt."""
    text = stated[-1]
    mentions = list(MENTION.finditer(text))
    if not mentions:
        return ""
    mention = mentions[-1]
    if len(stated) > 1:
        sentence = re.split(r"\n|[.,;] | (?:because|since|as) |\(", text)[0]
        result = next((m for m in mentions if m.end() > sentence.rfind("=")), mention)
        mention = result if "\n" not in text[: result.start()] else mention
    before, after = text[: mention.start()][-40:], text[mention.end() :][:100]
    if DOUBT_BEFORE.search(before) or DOUBT_AFTER.match(after):
        return ""
    return mention[0] + CLAUSE_END.split(CLAUSE.findall(after)[0])[0]


# Comparing two answers: as a choice, as words or as mathematics.

# math-verify's own removal of units would read `2h` and `2 \text{ or more}` as 2.
KEEP_UNITS = LatexNormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all")
LATEX = LatexExtractionConfig(boxed_match_priority=0, normalization_config=KEEP_UNITS)
LONGEST = 2000  # characters of an answer that is more than compared letter for letter
LEAD_IN = re.compile(r"(?:(?:the )?(?:(?:final|correct) )?(?:answer|option|choice)\b(?: is\b)?:? ?)+(?=\S)", re.I)
CHOICE = re.compile(r"[(\[]? ?([A-J])(?: ?[)\]][.:]?| ?[.:]| [-\u2013—](?= [a-z]{3})|$)(?: (?![+*/^=]|- )(.+))?", re.I)
SECOND_CHOICE = re.compile(
    r"(?<![\w°'\\])(?<!\d )(?:(?![AI] (?!and\b|is\b)[a-z])[A-J](?![\w'])|[a-j](?:[):.,]|$))"
    r"|(?i:\b(?:or|wrong|incorrect)\b)"
)
TRUTHS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
MATH_WORD = re.compile(r"\\(?:begin|end|operatorname)\{\w+\}(?:\{[lcr|]+\})?|\\[A-Za-z]+|sqrt|infinity|arc[a-z]{3}")


def same(gold: str, guess: str) -> bool:
    if gold == guess or max(len(gold), len(guess)) > LONGEST:
        return gold == guess
    right, given = _bare(gold), _bare(guess)
    if not given:
        return False
    if _tight(right) == _tight(given):
        return True
    if option := choice(gold):
        picked = choice(guess)
        if picked and picked[0] == option[0]:
            return not (picked[1] and option[1]) or same(option[1], picked[1])
        if option[1]:
            return not picked and same(option[1], guess)
        if not right.islower():  # a lone `e` or `i` may be mathematics after all
            return False
    if is_words(gold) or (_prose(right) and _words(right) == _words(given)):
        return _words(right) == _words(given)
    return _same_quantity(gold, guess if given == plain(guess) else given)


def choice(text: str) -> tuple[str, str] | None:
    """The letter of `B) granite` and its text, unless that goes on to name another option."""
    match = CHOICE.fullmatch(_bare(text))
    return (match[1].upper(), match[2] or "") if match and not SECOND_CHOICE.search(match[2] or "") else None


def is_words(text: str) -> bool:
    """As mathematics a word is a product of letters, and "no" would equal "on"."""
    text = split_unit(text)[0]
    return not re.search(r"[\d\\=+*/^<>(){}|_]| - ", text) and bool(
        re.search(r"^[A-Za-z][A-Za-z ]+!?$|[^\W\d]{3}|(?![\u03b1-\u03c9])[^\W\x00-\x7f]", text)
    )


def _bare(text: str) -> str:
    text = plain(text)
    return text[match.end() :] if (match := LEAD_IN.match(text)) else text


def _tight(text: str) -> str:
    """Without spaces, but for those that keep two numbers or two words apart."""
    return re.sub(r"(?<=\d) (?=\d)|(?<=[A-Za-z]) (?=[A-Za-z])", "\n", text).replace(" ", "")


def _words(text: str) -> str:
    text = _tight(unicodedata.normalize("NFKC", text).casefold().strip("!' "))
    return TRUTHS.get(text, text)


def _same_quantity(gold: str, guess: str) -> bool:
    (right, right_unit), (given, given_unit) = split_unit(gold), split_unit(guess)
    if {"am", "pm"} & {*right_unit, *given_unit} and right != given:  # as ratios, 1:10 and 2:20 are equal
        return False
    if units_agree(right_unit, given_unit) and _same_math(right, given):
        return True
    if right_unit == ["%"] and not given_unit:
        return _same_math(scale(right + " hundredths"), given)
    if given_unit == ["%"] and not right_unit:
        return _same_math(right, scale(given + " hundredths"))
    # The letter in `2k` or `2 m` may be a variable after all.
    right, given = plain(gold), plain(guess)
    return all(re.search(r"\b\d* ?[a-z]\b", side) for side in (right, given)) and _same_math(right, given)


def _same_math(right: str, given: str) -> bool:
    if _prose(right) != _prose(given):
        return False
    if _tight(right) == _tight(given):
        return True
    expected, guess = _parse(right), _parse(given)
    if not verify(expected, guess, timeout_seconds=None):
        return False
    # math-verify compares to a fixed number of decimals, so it takes any two tiny numbers as equal.
    if not all(getattr(x, "is_number", False) and x.evalf().is_finite for x in (expected[0], guess[0])):
        return True
    value, other = expected[0].doit().evalf(), guess[0].doit().evalf()
    return bool(abs(value) >= 1e-3 or abs(value - other) <= abs(value) * 1e-3)


def _prose(text: str) -> list[str]:
    """The words among mathematics. sympy multiplies their letters: `not 0` is 0, and `5 lemons` is `5 melons`."""
    text = MATH_WORD.sub(" ", text).lower()
    return re.findall(r"\bnot\b|\bnon?\b", text) + re.findall(r"[^\W\d_]{4,}", text.rpartition("=")[2])


def _parse(text: str) -> list[Any]:
    text = re.sub(r"(?<=\d) (?=\d{3}\b)", "", text).replace("°", r"^\circ").replace("%", r"\%")
    text = re.sub(r"^(-?[\d.]+)[eE]\+?(-?\d+)$", r"\1 \\cdot 10^{\2}", text)
    text = re.sub(r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}", text)
    if re.search(r"\d \d", re.sub(r"\\[a-z]*frac ?\d|[_^]\d", "", text)):  # it would add the two numbers up
        return []
    return parse(rf"\boxed{{{text}}}", [LATEX], "no_fallback", "first_match", parsing_timeout=None)


# Reading what stands around a number: scale words become arithmetic, and a unit is set apart.

FONT = r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|math(?:rm|bf|it|sf)|mbox|fbox|boxed|emph)"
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
DECIMAL = r"(?<![\d.,^/])(\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)"
SCALED = re.compile(rf"(?:{DECIMAL}|(?<=[\d}})]))[ -]?({'|'.join(SCALES)})s?\b(?!-| ?\d| (?:and )?[a-z]+ty\b)", re.I)
WORDS_AS_MATH = {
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
        product = Fraction((match[1] or "1").replace(",", "")) * SCALES[match[2].lower()]
        written = (
            str(product) if product.denominator == 1 else rf"\frac{{{product.numerator}}}{{{product.denominator}}}"
        )
        return written if match[1] else rf" \cdot {written}"

    return SCALED.sub(multiply, SCALED.sub(multiply, text))  # twice for `5 hundred thousand`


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


def _rewrite(text: str, rules: dict[str, str]) -> str:
    for pattern, replacement in rules.items():
        text = re.sub(pattern, replacement, text)
    return text

"""Whether two final answers say the same, as a choice, as words or as mathematics."""

import re
import unicodedata
from typing import Any

from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

from flatgrpo.rewards import quantities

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
    return _same_quantity(gold, guess if given == quantities.plain(guess) else given)


def choice(text: str) -> tuple[str, str] | None:
    """The letter of `B) granite` and its text, unless that goes on to name another option."""
    match = CHOICE.fullmatch(_bare(text))
    return (match[1].upper(), match[2] or "") if match and not SECOND_CHOICE.search(match[2] or "") else None


def is_words(text: str) -> bool:
    """As mathematics a word is a product of letters, and "no" would equal "on"."""
    text = quantities.split(text)[0]
    return not re.search(r"[\d\\=+*/^<>(){}|_]| - ", text) and bool(
        re.search(r"^[A-Za-z][A-Za-z ]+!?$|[^\W\d]{3}|(?![\u03b1-\u03c9])[^\W\x00-\x7f]", text)
    )


def _bare(text: str) -> str:
    text = quantities.plain(text)
    return text[match.end() :] if (match := LEAD_IN.match(text)) else text


def _tight(text: str) -> str:
    """Without spaces, but for those that keep two numbers or two words apart."""
    return re.sub(r"(?<=\d) (?=\d)|(?<=[A-Za-z]) (?=[A-Za-z])", "\n", text).replace(" ", "")


def _words(text: str) -> str:
    text = _tight(unicodedata.normalize("NFKC", text).casefold().strip("!' "))
    return TRUTHS.get(text, text)


def _same_quantity(gold: str, guess: str) -> bool:
    (right, right_unit), (given, given_unit) = quantities.split(gold), quantities.split(guess)
    if {"am", "pm"} & {*right_unit, *given_unit} and right != given:  # as ratios, 1:10 and 2:20 are equal
        return False
    if quantities.units_agree(right_unit, given_unit) and _same_math(right, given):
        return True
    if right_unit == ["%"] and not given_unit:
        return _same_math(quantities.scale(right + " hundredths"), given)
    if given_unit == ["%"] and not right_unit:
        return _same_math(right, quantities.scale(given + " hundredths"))
    # The letter in `2k` or `2 m` may be a variable after all.
    right, given = quantities.plain(gold), quantities.plain(guess)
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

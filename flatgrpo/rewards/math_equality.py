"""Whether two answers are the same: as a choice, as words or as mathematics.

math-verify's parser drops or reinterprets much of what it is given, and a policy finds every false positive. So its
verdict counts only for answers that also agree in all that it would lose. A miss costs less.
"""

import math
import re
import string
import unicodedata
from typing import Any

from flatgrpo.rewards.math_notation import is_finished, plain, scale, split_unit, units_agree

LONGEST = 2000  # characters of an answer that is more than compared letter for letter
LEAD_IN = re.compile(r"(?:(?:the )?(?:(?:final|correct) )?(?:answer|option|choice)\b(?: is\b)?:? ?)+(?=\S)", re.I)
CHOICE = re.compile(r"[(\[]? ?([A-J])(?: ?[)\]][.:]?| ?[.:]| [-\u2013—](?= [a-z]{3})|$)(?: (?![+*/^=]|- )(.+))?", re.I)
SECOND_CHOICE = re.compile(
    r"(?<![\w°'\\])(?<!\d )(?:(?![AI] (?!and\b|is\b)[a-z])[A-J](?![\w'])|[a-j](?:[):.,]|$))"
    r"|(?i:\b(?:or|wrong|incorrect)\b)"
)
TRUTHS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
MATH_WORD = re.compile(r"\\(?:begin|end|operatorname)\{\w+\}(?:\{[lcr|]+\})?|\\[A-Za-z]+|sqrt|infinity|arc[a-z]{3}")

# Notation that is no arithmetic, and so is compared as it is written.
LITERAL = re.compile(
    r"\d:\d\d(?!\d)|:.*:"  # a clock time, a ratio of three or more
    r"|(?<![\w.])\d+([-/.])\d+\1\d+(?![\w.])"  # a date
    r"|^[\d.]+ ?[%°k]? ?[-\u2013] ?[\d.]+ ?[%°k]?$"  # a range or a score
    r"|(?<![_\w])(?<!_\{)\d[\dA-F]*[)}]?_"  # a base
    r"|\\(?:angle|triangle)"
    r"|^(?=.*\d)(?:[A-Z][a-z]?(?:_?\{?\d+\}?)?){2,}$"  # a chemical formula
)
LETTER_THEN_DIGIT = re.compile(r"[A-Za-z] ?\d")  # as in 3x4, 2h30 and 10 to 20. No product is written like that.
NOT_A_FACTOR = re.compile(r"\\.?frac ?\w|\b(?:and|or|a?(?:sin|cos|tan)|log|ln)(?![a-z])|(?<=\d)[eE](?=-?\d)")
UNEVALUATED = re.compile(  # what a question would ask to have worked out
    r"\\(?:sum|prod|i+nt|lim|.?binom|det|gcd|partial)(?![a-z])|\\frac\{d[^{}]*\}\{d|\\(?:arc)?(?:sin|cos|tan)(?![a-z])"
)
RELATION = re.compile(r"[<>]|\\(?:le|ge|neq?)(?![a-z])")
# The left side of a solved equation: x, a_n, AB, Area, P(A), f(2) or an angle. Not 2x, xy, x^2 or x + y.
NAME = re.compile(
    r"(?:m? ?\\(?:angle|triangle|Delta|hat|bar|vec|overline) ?)?\{?"
    r"(?!\\?(?:a(?:rc)?)?(?:sin|cos|tan|cot|sec|csc|log|ln|exp|sqrt)h?\b|[abcxyz]{2,}\b)"
    r"(?:\\[A-Za-z]+|[^\W\d_]|[A-Z]+|[A-Za-z]{3}[A-Za-z ]*)\}?'*(?:_\{[^{}]*\}|_\w)?(?:\((?![a-z]\))[^()]*\))?"
)
CAPITAL = re.compile(r"(\\(?:Gamma|Delta|Theta|Lambda|Sigma|Phi|Psi|Omega)\b)|\\mathbb ?\{\w\}|\\[A-Za-z]+|([A-Z])")
TINY = 1e-3


def answers(question: str, gold: str, guess: str) -> bool:
    """Whether the guess is the gold, and is not just copied from the question. It may name what that asks for."""
    asked, (left, equals, _) = _tight(plain(question)), _tight(plain(guess[:LONGEST])).partition("=")
    is_asked_for = len(left) > 1 and f"{left}=" not in asked and re.search(rf"{re.escape(left)}(?![\w^+-])", asked)
    if equals and is_asked_for and "=" not in gold:  # as in "Find m + n"
        guess = guess.rpartition("=")[2]
    if not same(gold, guess):
        return False
    right, given = (_tight(_solution(split_unit(side[:LONGEST])[0])) for side in (gold, guess))
    numbers = [int(digits) for digits in re.findall(r"\d+", given)]
    is_simplest = is_finished(given) and not (re.search("frac|/", given) and math.gcd(*numbers[-2:]) > 1)
    return right == given or is_simplest or is_words(gold) or bool(choice(gold)) or given not in asked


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
    if not _only_numbers(right) or _only_numbers(given) or RELATION.search(given):  # or it might copy the question
        if units_agree(right_unit, given_unit) and _same_math(right, given):
            return True
        if right_unit == ["%"] and not given_unit:
            return _same_math(scale(right + " hundredths"), given)
        if given_unit == ["%"] and not right_unit:
            return _same_math(right, scale(given + " hundredths"))
    # The letter in `2k` or `2 m` may be a variable after all.
    if right_unit and given_unit and _only_numbers(right) and not _only_numbers(given):
        return False
    right, given = plain(gold), plain(guess)
    return all(re.search(r"(?<![\\A-Za-z])[a-z]\b", side.rpartition("=")[2]) for side in (right, given)) and _same_math(
        right, given
    )


def _only_numbers(text: str) -> bool:
    """Whether it is a finished number, or a list, tuple or matrix of such. Each may have a name, as in x = 4."""
    values = ", ".join(map(_solution, _items(text)))
    values = re.sub(r"\\(?:begin|end)\{\w+\}|\\left|\\right|\\[{}]", "", values)
    return all(is_finished(value.strip(" ()[]")) for value in re.split(r"[,;&]|\\\\", values))


def _solution(item: str) -> str:
    """The right side of an equation that is solved. Anything else stays whole."""
    left, *others = map(str.strip, re.split(r"=|\\approx|≈", item))
    is_arithmetic = not re.search(r"[^\W\d]", MATH_WORD.sub("", left))
    is_tuple_of_names = re.fullmatch(r"\(?\w(?:, ?\w)*\)", left)
    return others[-1] if others and (is_arithmetic or is_tuple_of_names or NAME.fullmatch(left)) else item


def _without_separators(text: str) -> str:
    return re.sub(r"(?<![\d,.])\d{1,3}(?:,\d{3})+(?!,?\d)", lambda number: number[0].replace(",", ""), text)


def _items(text: str) -> list[str]:
    """The parts of a list. Commas within brackets do not divide it."""
    text = re.sub(r"^(?:\\left)?\\\{([^|]*?)(?:\\right)?\\\}$", r"\1", _without_separators(text))
    items, depth = [""], 0
    for piece in re.split(r"([,;()\[\]{}]|\b(?:and|or)\b)", text):
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if piece in (",", ";", "and", "or") and depth == 0:
            items.append("")
        else:
            items[-1] += piece
    return [item.strip() for item in items if item.strip()]


def _same_math(right: str, given: str) -> bool:
    if _prose(right) != _prose(given):
        return False
    if _tight(right) == _tight(given):
        return True
    if _is_literal(right) or _is_literal(given):
        return _as_literal(right) == _as_literal(given)
    if UNEVALUATED.search(given) and not UNEVALUATED.search(right):
        return False
    if _solution(right).count("'") != _solution(given).count("'"):  # the parser drops a derivative's prime
        return False

    if bool(RELATION.search(right)) != bool(RELATION.search(given)):
        right, given = _as_intervals(right), _as_intervals(given)
        if RELATION.search(right + given):
            return False
    elif RELATION.search(right) and ("or" in right.split()) != ("or" in given.split()):
        return False
    expected, found = _items(right), _items(given)
    if len(expected) == 1 < len(found) and right.startswith("(") and all("=" in item for item in found):
        return _same_item(right, f"({', '.join(map(_solution, sorted(found)))})")  # x = 1, y = 2 is the point (1, 2)
    if len(expected) != len(found) or len(found) < 2:
        return (len(expected) == len(found) or r"\pm" in right + given) and _same_item(right, given)
    for item in expected:  # in any order, but each as often
        match = next((other for other in found if _same_math(item, other)), None)
        if match is None:
            return False
        found.remove(match)
    return True


def _is_literal(text: str) -> bool:
    text = _solution(text)
    return bool(LITERAL.search(text) or LETTER_THEN_DIGIT.search(MATH_WORD.sub("+", NOT_A_FACTOR.sub("+", text))))


def _as_literal(text: str) -> str:
    """Without braces, spaces, an hour's leading zero, and the _ of a formula."""
    return re.sub(r"[{} ]|^0(?=\d:)|(?<=[G-Za-z])_", "", _solution(text)).replace("\u2013", "-")


def _as_intervals(text: str) -> str:
    """Conditions on one variable, such as `x < 1 or 2 < x < 3`, as a union of intervals. Other text stays as it is."""
    intervals = []
    for condition in text.split(" or "):
        pieces = [piece.strip() for piece in re.split(r"([<>]|\\[lg]e\b)", condition)]
        if any(sign in (">", r"\ge") for sign in pieces):
            pieces = [{">": "<", r"\ge": r"\le", "<": "?", r"\le": "?"}.get(x, x) for x in reversed(pieces)]
        if len(pieces) == 3:
            is_upper_bound = re.fullmatch("[A-Za-z]", pieces[0])
            pieces = [r"-\infty", "<", *pieces] if is_upper_bound else [*pieces, "<", r"\infty"]
        match pieces:
            case [low, "<" | r"\le" as first, name, "<" | r"\le" as second, high] if re.fullmatch("[A-Za-z]", name):
                intervals.append(f"{'(' if first == '<' else '['}{low}, {high}{')' if second == '<' else ']'}")
            case _:
                return text
    return r" \cup ".join(intervals)


def _same_item(right: str, given: str) -> bool:
    from math_verify import verify

    if ("=" in right) != ("=" in given):  # math-verify would take the last side of any equation
        is_function = re.match(r"[A-Za-z]\([a-z]\) ?=", right if "=" in right else given)
        is_function = None if is_finished(right) or is_finished(given) else is_function  # f(x) = 0 is to be solved
        right, given = (x.partition("=")[2] or x if is_function else _solution(x) for x in (right, given))
        if "=" in right + given:
            return False
    if all(re.fullmatch(r"-?\d*\.?\d+", side) for side in (right, given)) and "." in right + given:
        return math.isclose(float(right), float(given), rel_tol=1e-14)  # nothing needs rounding but a float's residue
    expected, guess = map(_parse, _with_case(right, given))
    if not verify(expected, guess, timeout_seconds=None):
        return False
    # math-verify compares to a fixed number of decimals, so it takes any two tiny numbers as equal.
    tiny, others = (sorted(_tiny_values(side[0]), key=lambda x: x.as_real_imag()) for side in (expected, guess))
    return len(tiny) == len(others) and all(abs(x - y) <= TINY * abs(x) for x, y in zip(tiny, others, strict=True))


def _with_case(right: str, given: str) -> list[str]:
    """Each capital becomes a letter that neither side has, since the parser makes no difference between R and r."""
    used = MATH_WORD.sub("", right + given).lower()
    spare = [letter for letter in string.ascii_lowercase if letter not in used + "deio"]
    letters: dict[str, str] = {}

    def rename(match: re.Match[str]) -> str:
        capital = match[1] or match[2]
        if capital and capital not in letters and spare:
            letters[capital] = f" {spare.pop()}"
        return letters.get(capital, match[0])

    return [CAPITAL.sub(rename, re.sub(r"(?<=\d)E(?=[-+]?\d)", "e", side)).strip() for side in (right, given)]


def _tiny_values(parsed: Any) -> list[Any]:
    """Those of the expressions in an equation, tuple, set or matrix. Each variable gets a number of its own."""
    if getattr(parsed, "is_Matrix", False) or not hasattr(parsed, "as_coeff_Mul"):
        parts = parsed if getattr(parsed, "is_Matrix", False) else parsed.args
        return [value for part in parts for value in _tiny_values(part)]
    value = parsed.doit().subs({symbol: 1 + ord(str(symbol)[0]) / 997 for symbol in parsed.free_symbols}).evalf()
    is_tiny = value.is_number and value.is_finite and 0 < abs(value) < TINY
    return [value] if is_tiny else []


def _prose(text: str) -> list[str]:
    """The words among mathematics. sympy multiplies their letters: `not 0` is 0, and `5 lemons` is `5 melons`."""
    text = MATH_WORD.sub(" ", text).lower()
    return re.findall(r"\bnot\b|\bnon?\b", text) + re.findall(r"[^\W\d_]{4,}", text.rpartition("=")[2])


def _parse(text: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse

    text = re.sub(r"(?<=\d) (?=\d{3}\b)", "", text).replace("°", r"^\circ").replace("%", r"\%")
    text = re.sub(r"^(-?[\d.]+)[eE]\+?(-?\d+)$", r"\1 \\cdot 10^{\2}", text)
    text = re.sub(r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}", text)
    if re.search(r"\d \d", re.sub(r"\\[a-z]*frac ?\d|[_^]\d", "", text)):  # it would add the two numbers up
        return []
    # math-verify's own removal of units would read `2h` and `2 \text{ or more}` as 2.
    keep_units = LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all"
    )
    latex = LatexExtractionConfig(boxed_match_priority=0, normalization_config=keep_units)
    return parse(rf"\boxed{{{text}}}", [latex], "no_fallback", "first_match", parsing_timeout=None)

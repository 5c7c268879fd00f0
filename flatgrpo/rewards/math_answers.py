"""The grader behind `math_match`: find the final answer in a completion and in the gold, and compare the two."""

import contextlib
import logging
import re
import resource
from collections.abc import Callable

import psutil

from flatgrpo.rewards.math_equality import CHOICE, LONGEST, TRUTHS, answers, choice, is_words, same
from flatgrpo.rewards.math_notation import plain, split_unit
from flatgrpo.workers import cpu_limit

CPU_SECONDS, BYTES = 5, 2**30  # for each completion
NUMBER_WITH_UNIT = re.compile(r"(-?\\?\$?\d[\d,]*(?:\.\d+)?)(?: +[A-Za-z]{2,})+")  # 72 clips
HEADING = re.compile(r"\d+[.)] +\S|.*(?<![\\A-Za-z])[A-Za-z]{2}")  # Markdown's "#### 1. Cost" and "#### Step 2"
SCALE_AFTER = re.compile(r"(?:[ $*]|\\[) ,]|\\text\{){0,6}(hundred|thousand|[a-z]+illion)\b", re.I)  # \boxed{5} million
BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{|(?![a-z]) *(-?\d[\d,.]*(?<![,.])|\w\b|\\[a-z]+(?:\{[^{}]*\})*))")
# Between two boxes that are one answer, without fonts and delimiters: "cm or maybe", or ", y =".
JOINER = re.compile(
    r"(?:\w+ )??[,;(]? ?\(?(?:(and|or)(?: (?:maybe|perhaps|possibly|else|even))?\b,? ?|(?<!\w ))(?:\w(?:_\S+)? ?=)?"
)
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
    r"(?:\b\d+[a-z]|\b[a-z] ?[-+^/] ?\d+[a-z]?|\|[a-z])\b(?: ?[-+] ?\w+)*[)|]? ?=|"  # an equation that is not solved
    r"(?<![-=<>])[<>≤≥≠±√]=?|!=|\\(?:neq?|[lg]eq?|pm|sqrt|times|cdot)|[\w)] ?[-\u2013+*/^\u00d7]|\}(?=\{))[ ({]*$",
    re.I,
)
DOUBT_AFTER = re.compile(
    r"(?:[^.\n]{0,30}?\b(?:or|at (?:least|most)|and (?:up|above|over|more)|is(?: not|n't| wrong| incorrect))\b"
    r"| ?(?:(?:to|out of) \$?\d|[\u2013±<>≤≥]|\(?(?:maybe|perhaps))|, (?:maybe|perhaps)|\(|!\w"
    r"| (?:to the \w*(?:power|th)\b|(?:\(|in |\(in )(?:hundred|thousand|[a-z]+illion)))"
)


def load_in_worker() -> Callable[[tuple[str, str, bool, str]], float | None]:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its alarm is off
    grade("0.5", "1/2", strict=False)  # imports sympy, outside any completion's time
    return grade_within_limits


def grade_within_limits(case: tuple[str, str, bool, str]) -> float | None:
    """For a worker process, which ends when its time is up.

    math-verify's own alarm cannot stop arithmetic in C. And it counts wall time: a busy machine fails right answers.
    """
    ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
    with contextlib.suppress(ValueError):  # a lower limit holds already
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + BYTES, ceiling))
    try:
        with cpu_limit(CPU_SECONDS):
            return grade(*case)
    except (ArithmeticError, MemoryError, RecursionError, TypeError, ValueError):  # sympy, on numbers it cannot size
        return 0.0


def grade(text: str, answer: str, strict: bool, question: str = "") -> float | None:
    """1 or 0, or None if `answer` is none."""
    gold = find_gold(answer)
    if not gold:
        return None
    verbal = is_words(gold) or bool(choice(gold))
    if marked := _marked(text, wordy=verbal or _is_heading(gold)):
        return float(all(answers(question, gold, guess) for guess in set(marked if strict else marked[-1:])))
    if strict:
        return 0.0
    if text.strip() == gold:
        return 1.0
    parts = re.split(r"</?[a-z_]+>", re.sub(r"(?<!\d)\*\*|\*\*(?!\d)", "", text).replace("<answer>", "\nanswer: "))
    stated = ANSWER_IS.split("\n".join(parts))
    line = stated[-1].strip().partition("\n")[0] if len(stated) > 1 else parts[-1].strip()
    if verbal or plain(line) == plain(gold):
        return float(same(gold, line))
    return float(answers(question, gold, _mentioned(stated)))


def find_gold(answer: str) -> str:
    """The final answer in a dataset's solution. "" if that is N/A, only punctuation, or LaTeX that is cut off."""
    gold = (_marked(answer, wordy=True) or [answer.strip()])[-1]
    braces = re.findall(r"(?<!\\)[{}]", gold)
    if braces.count("{") != braces.count("}") or re.search(r"\\(?:.?frac|sqrt)(?:\{\})*\s*$", gold):
        return ""
    return "" if re.fullmatch(r"(?i)n/a|[-?.,;:#_\\{}()\[\]$* ]*", plain(gold)) else gold


def _marked(text: str, wordy: bool) -> list[str]:
    """The `####` lines, then the boxes, which so outrank them. If `wordy`, an answer may look like a heading."""
    boxes = _boxed(text)
    found = re.findall(r"(?<!#)####([^\n#]+)(?=\s*([^\s#]?))", text)
    lines = [(line.strip(), body) for line, body in found if line.strip(" \t\r*.") and not BOX.search(line)]
    if boxes or not wordy:
        return [line for line, _ in lines if not _is_heading(line)] + boxes
    if answers := [line for line, body in lines if not (body and _is_heading(line))]:
        return answers
    return [line for line, _ in lines[-1:] if not ANSWER_IS.search(text.rpartition(line)[2])]


def _is_heading(line: str) -> bool:
    line = plain(line[:LONGEST])
    if NUMBER_WITH_UNIT.match(line) or re.match(r"-?\.?\d(?!\d*[.)] )|\\frac", split_unit(line)[0]):
        return False
    if re.search(r"[=<>]|\\[lg]e\b", line) and not re.search(r"(?<!\\)\b[A-Za-z]{4}", line):
        return False
    lettered = CHOICE.fullmatch(line)
    return bool(HEADING.match(line)) and line.lower() not in TRUTHS and not (lettered and line[1] != ".")


def _boxed(text: str) -> list[str]:
    """What the boxes hold. Those that are joined in one phrase are one answer, so "1 or 2" is not 2."""
    phrases: list[list[str]] = []
    end = 0
    for mark in BOX.finditer(text):
        if mark.start() < end:
            continue
        between, end = text[end : mark.start()], mark.end()
        depth = 0 if mark[1] else 1
        while depth and end < len(text):
            depth += {"{": 1, "}": -1}.get(text[end], 0)
            end += 1
        if depth:
            break
        box = mark[1] or text[mark.end() : end - 1].strip()
        if scale := SCALE_AFTER.match(text, end):
            box += f" {scale[1]}"
        joiner = JOINER.fullmatch(plain(between[:100].replace("$", " ").replace(".", "?")))
        if not (phrases and joiner and (joiner[1] or "," in joiner[0] or "\n" not in between)):
            phrases.append([box])
        elif len(phrases[-1]) > 1 or not same(phrases[-1][0], box):  # one value may be boxed in two spellings
            phrases[-1] += [f" {joiner[1]} " if joiner[1] else ", ", box]
    return ["".join(phrase) for phrase in phrases]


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

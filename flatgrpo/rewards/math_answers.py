"""Find the final answer in a text and compare it with the right one, for `rewards.math_match`."""

import contextlib
import logging
import re
import resource
import signal

import psutil

from flatgrpo.rewards import equivalence, quantities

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
    """For a helper process, which ends when its time is up.

    math-verify's own alarm cannot stop arithmetic in C. And it counts wall time: a busy machine fails right answers.
    """
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its alarm is off
    ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
    with contextlib.suppress(ValueError):  # a lower limit holds already
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + BYTES, ceiling))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        return grade(*case)
    except (ArithmeticError, MemoryError, RecursionError, TypeError, ValueError):  # sympy, on numbers it cannot size
        return 0.0
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def grade(text: str, answer: str, strict: bool) -> float | None:
    """1 or 0, or None if `answer` is none: empty, N/A, only punctuation, or LaTeX that is cut off."""
    gold = (_marked(answer, wordy=True) or [answer.strip()])[-1]
    if _is_no_answer(gold):
        return None
    verbal = equivalence.is_words(gold) or bool(equivalence.choice(gold))
    if marked := _marked(text, wordy=verbal or _is_heading(gold)):
        return float(all(equivalence.same(gold, guess) for guess in set(marked if strict else marked[-1:])))
    if strict:
        return 0.0
    if text.strip() == gold:
        return 1.0
    parts = re.split(r"</?[a-z_]+>", re.sub(r"(?<!\d)\*\*|\*\*(?!\d)", "", text).replace("<answer>", "\nanswer: "))
    stated = ANSWER_IS.split("\n".join(parts))
    line = stated[-1].strip().partition("\n")[0] if len(stated) > 1 else parts[-1].strip()
    if verbal or quantities.plain(line) == quantities.plain(gold):
        return float(equivalence.same(gold, line))
    return float(equivalence.same(gold, _mentioned(stated)))


def _is_no_answer(gold: str) -> bool:
    braces = re.findall(r"(?<!\\)[{}]", gold)
    if braces.count("{") != braces.count("}") or re.search(r"\\(?:.?frac|sqrt)(?:\{\})*\s*$", gold):
        return True
    return bool(re.fullmatch(r"(?i)n/a|[-?.,;:#_\\{}()\[\]$* ]*", quantities.plain(gold)))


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
    line = quantities.plain(line[: equivalence.LONGEST])
    if NUMBER_WITH_UNIT.match(line) or re.match(r"-?\.?\d(?!\d*[.)] )|\\frac", quantities.split(line)[0]):
        return False
    lettered = equivalence.CHOICE.fullmatch(line)
    return bool(HEADING.match(line)) and line.lower() not in equivalence.TRUTHS and not (lettered and line[1] != ".")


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

"""Tell a turn's answer from the reasoning before it, by the marks that model families and prompts put around that."""

import re

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # of a message that has it apart from its content
TAGS = ("think", "thinking", "thought", "reasoning", "seed:think")
MARKS = {f"<{tag}>": f"</{tag}>" for tag in TAGS} | {  # each opening mark, and the pattern that closes it
    "[THINK]": r"\[/THINK\]",  # Mistral
    "<|begin_of_thought|>": r"<\|end_of_thought\|>",
    "◁think▷": "◁/think▷",  # Kimi
    "<|START_THINKING|>": r"<\|END_THINKING\|>(?:<\|START_RESPONSE\|>)?",  # Cohere
    "<|channel>thought": r"<channel\|>",  # Gemma 4
    "<|channel|>": r"<\|channel\|>final[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>",  # gpt-oss
}
OPENING = "|".join(map(re.escape, MARKS))
ANY_MARK = re.compile("|".join([*MARKS.values(), OPENING]))
WORDS = ("<thinking>", "<thought>", "<reasoning>")  # an answer may mention these, so they count only on a new line
# A text prompt may go on for a few words after its mark, as in "Assistant: <think> Let me see."
OPENED = re.compile(rf"({OPENING})\s*\Z|[\n:] ?({OPENING})(?:(?![Aa]ssistant)[^<\[:])*\Z")
AFTER_ANSWER = re.compile(r"<\|(?:end|return|END_RESPONSE)\|>")


def open_mark(context: str) -> str:
    """The mark with which a prompt has opened the reasoning for the model, or ""."""
    match = OPENED.search(context[-200:])
    return match[1] or match[2] if match else ""


def answer_start(text: str, context: str = "") -> int | None:
    """Where the answer begins in a turn that follows `context`. None if the reasoning is unfinished.

    A closing mark counts even with no opening one, since a prompt that we do not see may have had that.
    """
    start, opened = 0, open_mark(context)
    for mark in ANY_MARK.finditer(text):
        if mark[0] in MARKS:
            before = text[max(start, mark.start() - 20) : mark.start()].rstrip(" ")
            if not opened and (mark[0] not in WORDS or before[-1:] in ("", "\n")):
                opened = mark[0]
        elif not opened or re.fullmatch(MARKS[opened], mark[0]):
            start, opened = mark.end(), ""
    return None if opened else start


def answer_of(text: str, context: str = "") -> str:
    """What follows the reasoning. Unfinished reasoning has no answer."""
    start = answer_start(text, context)
    return "" if start is None else AFTER_ANSWER.split(text[start:])[0]

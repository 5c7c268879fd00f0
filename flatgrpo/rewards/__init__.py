"""The built-in rewards. Their options, which `rewards.kwargs` sets, come after the `*`.

Each can also be called directly, from any thread, as in `math_match(["So it is 0.5."], ["1/2"])`. Importing this module
is quick: sympy, reasoning-gym and torch are loaded only by the reward that needs them.
"""

import math
import pkgutil
import re
from functools import partial
from typing import Any

from flatgrpo.errors import UserError, log
from flatgrpo.rewards import gym
from flatgrpo.workers import ProcessPool, WorkerError

MATH_WORKERS = 4
THINK_THEN_ANSWER = r"<think>(?:(?!</?think>).)*</think>(?!.*</?think>)\s*\S.*"
FULL_MARKS = 1 - 1e-9  # some scorers add up fractions
OPEN_TAG = re.compile(r"<\w+>\s*\Z")
_math_pool = ProcessPool(partial(pkgutil.resolve_name, "flatgrpo.rewards.math_answers:grade_within_limits"))


def exact_match(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    """1 if the completion is the answer, apart from white space around them. None for an empty answer."""
    scores: list[float | None] = []
    for text, value in zip(map(last_text, completions), answer, strict=True):
        spellings = {str(value).strip()}
        if type(value) in (float, bool):  # Python's spelling may not be the author's: 18.0, 1e-05, True
            spellings |= {_gold(value), str(value).lower()}
        scores.append(float(text.strip() in spellings) if _gold(value) else None)
    return scores


def math_match(completions: list[Any], answer: list[Any], *, strict: bool = False, **_: Any) -> list[float | None]:
    r"""1 if the completion's final answer is the answer, as mathematics, a choice or words. None for an empty answer.

    A final answer is marked by `\boxed{}` or `####`. Without a mark one is looked for in the text, unless
    `strict`, which also gives 0 to several marked answers that differ. One that takes too long to judge scores 0.
    """
    cases = [(last_text(text), _gold(gold), strict) for text, gold in zip(completions, answer, strict=True)]
    unique = list(dict.fromkeys(cases))
    scores = dict(zip(unique, _math_pool.map(unique, MATH_WORKERS), strict=True))
    for case, result in scores.items():
        if isinstance(result, WorkerError) and result.trace:
            raise RuntimeError(result.trace)
        if isinstance(result, Exception):
            log(f"math_match ran out of time or memory on a completion that ends {case[0][-80:]!r}. It scores 0.")
            scores[case] = 0.0
    return [scores[case] for case in cases]


def regex_format(
    completions: list[Any],
    prompts: list[Any] | None = None,
    rendered_prompt: list[str] | None = None,
    *,
    pattern: str = THINK_THEN_ANSWER,
    **_: Any,
) -> list[float]:
    """1 if the whole reply matches `pattern`, with or without the start that the prompt wrote for it."""
    compiled, scores = re.compile(pattern, re.DOTALL), []
    for index, text in enumerate(map(last_text, completions)):
        prompt = prompts[index] if prompts else ""
        starts = ["", *OPEN_TAG.findall(rendered_prompt[index] if rendered_prompt else last_text(prompt))]
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            starts.append(last_text(prompt))
        last = {} if isinstance(completions[index], str) else completions[index][-1]
        if reasoning := last.get("reasoning_content") or last.get("thinking"):  # a tokenizer's parser took it out
            starts.append(f"<think>{reasoning}</think>")
        scores.append(float(any(compiled.fullmatch((start + text).strip()) for start in starts)))
    return scores


def length(completion_ids: list[list[int]], *, target: int = 0, **_: Any) -> list[float]:
    """Minus the number of tokens by which the completion misses `target`."""
    return [float(-abs(len(ids) - target)) for ids in completion_ids]


def reward_model(
    prompts: list[Any], completions: list[Any], *, model: str, label: str = "", truncate: bool = False, **_: Any
) -> list[float]:
    """What a sequence classifier makes of prompt and completion: its one logit, or the probability of `label`."""
    from flatgrpo.rewards import classifier

    return classifier.judge(model, [p + c for p, c in zip(prompts, completions, strict=True)], label, truncate)


def reasoning_gym(
    completions: list[Any], reasoning_gym: list[str | None] | None = None, *, partial: bool = False, **_: Any
) -> list[float | None]:
    """1 if the task's own scorer gives the answer full marks, or with `partial` its score. None for other rows."""
    scores: list[float | None] = []
    for text, problem in zip(map(last_text, completions), reasoning_gym or [None] * len(completions), strict=True):
        answer = _final_answer(text)  # a closing full stop may be the answer's own, so both are tried
        mark = gym.score(problem, list(dict.fromkeys([answer, answer.removesuffix(".").rstrip()]))) if problem else None
        scores.append(mark if partial or mark is None else float(mark >= FULL_MARKS))
    return scores


BUILT_IN: dict[str, Any] = {
    function.__name__: function
    for function in (exact_match, math_match, regex_format, length, reward_model, reasoning_gym)
}


def last_text(completion: Any) -> str:
    """Of several messages, the assistant's last. A tool's result is not the policy's answer."""
    if isinstance(completion, str):
        return completion
    said = [message for message in completion if message.get("role", "assistant") == "assistant"]
    return (said[-1].get("content") or "") if said else ""


def _final_answer(text: str) -> str:
    """What follows the reasoning, or its last <answer> tag. The prompt may have opened either tag."""
    text = text.rpartition("</think>")[2].partition("<think>")[0]
    return text.rsplit("</answer>", 1)[0].rpartition("<answer>")[2].strip()


def _gold(answer: Any) -> str:
    if isinstance(answer, list | dict):
        raise UserError(f"The answer {answer!r:.80} is neither text nor a number. Check data.answer_column.")
    if isinstance(answer, float):
        import numpy as np

        return "" if math.isnan(answer) else np.format_float_positional(answer, trim="-")
    return "" if answer is None else str(answer).strip()

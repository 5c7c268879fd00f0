"""The built-in rewards. Their options, which `rewards.kwargs` sets, come after the `*`.

Each can also be called directly, from any thread, as in `math_match(["So it is 0.5."], ["1/2"])`. Importing this module
is quick: sympy, reasoning-gym and torch are loaded only by the reward that needs them.

The graders judge only a completion's answer, never its reasoning. In a run, `completion_answers` has those as the
episode parsed them. A direct call finds them by the marks around the reasoning.
"""

import math
import re
from typing import Any

from flatgrpo.chat.reasoning import REASONING_KEYS, answer_of
from flatgrpo.errors import UserError, log
from flatgrpo.rewards import gym, math_answers
from flatgrpo.workers import ProcessPool, WorkerError

MATH_WORKERS = 4
THINK_THEN_ANSWER = r"<think>(?:(?!</?think>).)*</think>(?!.*</?think>)\s*\S.*"
FULL_MARKS = 1 - 1e-9  # some scorers add up fractions
OPEN_TAG = re.compile(r"<\w+>\s*\Z")
Answers = list[str] | None
_math_pool = ProcessPool(math_answers.load_in_worker)


def exact_match(
    completions: list[Any], answer: list[Any], completion_answers: Answers = None, **_: Any
) -> list[float | None]:
    """1 if the completion's answer is the gold, apart from white space around them. None for an empty gold."""
    scores: list[float | None] = []
    for text, gold in zip(completion_answers or _answers(completions), map(_only_item, answer), strict=True):
        spellings = {str(gold).strip()}
        if type(gold) in (float, bool):  # Python's spelling may not be the author's: 18.0, 1e-05, True
            spellings |= {gold_text(gold), str(gold).lower()}
        scores.append(float(text.strip() in spellings) if gold_text(gold) else None)
    return scores


def math_match(
    completions: list[Any],
    answer: list[Any],
    completion_answers: Answers = None,
    prompts: list[Any] | None = None,
    *,
    strict: bool = False,
    **_: Any,
) -> list[float | None]:
    r"""1 if the completion's final answer is the gold, as mathematics, a choice or words. None for an empty gold.

    A final answer is marked by `\boxed{}` or `####`. Without a mark one is looked for in the text, unless
    `strict`, which also gives 0 to several marked answers that differ. One that takes too long to judge scores 0.
    """
    texts = completion_answers or _answers(completions)
    questions = map(_question, prompts or [""] * len(texts))
    cases = [(text, gold_text(gold), strict, asked) for text, gold, asked in zip(texts, answer, questions, strict=True)]
    unique = list(dict.fromkeys(cases))
    scores = dict(zip(unique, _math_pool.map(unique, MATH_WORKERS), strict=True))
    for case, result in scores.items():
        if isinstance(result, WorkerError):  # only the completion's own doing may score 0
            result, control = _math_pool.map([case, ("0.5", "1/2", False, "")])
            if isinstance(result, WorkerError) and (result.trace or control != 1):
                raise RuntimeError(f"The grader {result.what}\n{result.trace}")
        if isinstance(result, Exception):
            log(f"math_match ran out of time or memory on a completion that ends {case[0][-80:]!r}. It scores 0.")
            result = 0.0
        scores[case] = result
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
    prompts: list[Any],
    completions: list[Any],
    completion_answers: Answers = None,
    *,
    model: str,
    label: str = "",
    truncate: bool = False,
    **_: Any,
) -> list[float]:
    """What a sequence classifier makes of prompt and answers: its one logit, or the probability of `label`."""
    from flatgrpo.rewards import classifier

    samples = []
    for prompt, completion, answer in zip(
        prompts, completions, completion_answers or _answers(completions), strict=True
    ):
        if isinstance(completion, str):  # an agent's is text, even if its row has messages
            samples.append(
                prompt + answer if isinstance(prompt, str) else [*prompt, {"role": "assistant", "content": answer}]
            )
            continue
        messages = [
            {key: value for key, value in message.items() if key not in REASONING_KEYS} for message in completion
        ]
        turns = [message for message in messages if message["role"] == "assistant"]
        for turn in turns:
            turn["content"] = answer if turn is turns[-1] else answer_of(turn.get("content") or "")
        samples.append(prompt + messages)
    return classifier.judge(model, samples, label, truncate)


def reasoning_gym(
    completions: list[Any],
    reasoning_gym: list[str | None] | None = None,
    completion_answers: Answers = None,
    *,
    partial: bool = False,
    **_: Any,
) -> list[float | None]:
    """1 if the task's own scorer gives the answer full marks, or with `partial` its score. None for other rows."""
    scores: list[float | None] = []
    problems = reasoning_gym or [None] * len(completions)
    for text, problem in zip(completion_answers or _answers(completions), problems, strict=True):
        answer = text.rsplit("</answer>", 1)[0].rpartition("<answer>")[2].strip()  # the prompt may have opened the tag
        spellings = dict.fromkeys([answer, answer.removesuffix(".").rstrip()])  # a full stop may be the answer's own
        mark = gym.score(problem, list(spellings)) if problem else None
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


def _answers(completions: list[Any]) -> list[str]:
    return [answer_of(last_text(completion)) for completion in completions]


def _question(prompt: Any) -> str:
    """The end of the user's last message."""
    if not isinstance(prompt, str):
        prompt = next((message["content"] for message in reversed(prompt) if message["role"] == "user"), "")
    return (prompt if isinstance(prompt, str) else "".join(part.get("text", "") for part in prompt))[-2000:]


def _only_item(answer: Any) -> Any:
    return answer[0] if isinstance(answer, list) and len(answer) == 1 else answer


def gold_text(answer: Any) -> str:
    """A dataset's answer as the graders read it. It is empty if there is none."""
    answer = _only_item(answer)
    if isinstance(answer, list | dict):
        raise UserError(f"The answer {answer!r:.80} is neither text nor a number. Check data.answer_column.")
    if isinstance(answer, float):
        import numpy as np

        return "" if math.isnan(answer) else np.format_float_positional(answer, trim="-")
    return "" if answer is None else str(answer).strip()

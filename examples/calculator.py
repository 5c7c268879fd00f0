"""Word problems for a model with a calculator. The model chooses two numbers and an operator; it writes no code.

    user       Anna has 57 coins and loses 23.
    assistant  <think>minus</think>
               <tool_call>{"name": "calc", "arguments": {"a": 57, "op": "minus", "b": 23}}</tool_call>
    tool       34
    assistant  34

Half of the demonstrations call the tool, and half just state the result, which a small model cannot imitate. That the
tool pays is left for RL to find out. No held-out pair of numbers occurs in either training set.
"""

import operator
import random
from typing import Any

OPERATORS = {"plus": operator.add, "minus": operator.sub, "times": operator.mul, "over": operator.truediv}
VERBS = {"plus": ["gets", "finds"], "minus": ["loses", "sells"]}
NAMES = ["Anna", "Ben", "Carl", "Emma", "Jack", "Kate", "Lucy", "Paul"]
THINGS = ["coins", "books", "cards", "apples", "pens", "eggs"]
HELD_OUT, DEMONSTRATIONS = 100, 400


def calc(a: float, op: str, b: float) -> float:
    """Calculate with two numbers.

    Args:
        a: The first number.
        op: One of plus, minus, times and over.
        b: The second number.
    """
    if op not in OPERATORS or not all(isinstance(x, int | float) for x in (a, b)):
        raise ValueError(f"give two numbers and one of {', '.join(OPERATORS)}")
    return OPERATORS[op](a, b)


def ask_again(messages: list[dict[str, Any]], second_prompt: str) -> str | None:
    """An environment: after the first answer, the user asks a second problem."""
    return second_prompt if sum(message["role"] == "user" for message in messages) == 1 else None


def right_answer(completions: list[list[dict[str, Any]]], answer: list[str], **_: Any) -> list[float]:
    """1 if the model's last message is the answer, its reasoning aside."""
    said = [messages[-1]["content"].rpartition("</think>")[2].strip() for messages in completions]
    return [float(text == gold) for text, gold in zip(said, answer, strict=True)]


def problems() -> list[dict[str, Any]]:
    """One fixed sequence of problems, each with another pair of numbers."""
    generator = random.Random(0)
    pairs = [(a, b) for a in range(20, 100) for b in range(2, a)]
    rows = []
    for a, b in generator.sample(pairs, len(pairs)):
        op = generator.choice(list(VERBS))
        name, things, verb = (generator.choice(words) for words in (NAMES, THINGS, VERBS[op]))
        rows.append(
            {"prompt": f"{name} has {a} {things} and {verb} {b}.", "answer": str(calc(a, op, b)), "a": a, "b": b}
        )
    return rows


def held_out() -> list[dict[str, Any]]:
    return problems()[:HELD_OUT]


def training() -> list[dict[str, Any]]:
    return problems()[HELD_OUT + DEMONSTRATIONS :]


def two_problems() -> list[dict[str, Any]]:
    """For `ask_again`. The second problem's answer counts."""
    rows = training()
    pairs = zip(rows[::2], rows[1::2], strict=False)
    return [{"prompt": one["prompt"], "second_prompt": two["prompt"], "answer": two["answer"]} for one, two in pairs]


def demonstrations() -> list[dict[str, Any]]:
    generator, rows = random.Random(1), []
    for problem in problems()[HELD_OUT : HELD_OUT + DEMONSTRATIONS]:
        result = problem["answer"]
        op = "plus" if int(result) > problem["a"] else "minus"
        call = {"name": "calc", "arguments": {"a": problem["a"], "op": op, "b": problem["b"]}}
        messages = [
            {"role": "user", "content": problem["prompt"]},
            {
                "role": "assistant",
                "content": f"<think>{op}</think>",
                "tool_calls": [{"type": "function", "function": call}],
            },
            {"role": "tool", "content": result},
            {"role": "assistant", "content": result},
        ]
        rows.append({"messages": messages if generator.random() < 0.5 else [messages[0], messages[-1]]})
    return rows

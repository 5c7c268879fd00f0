"""An agent on the `openai` client that does arithmetic with a calculator. It imports nothing of flatgrpo.

The model picks a tool and its arguments, reads the result, and gives the answer. Both replies are structured output, so
it has no format to learn. The held-out questions have other numbers than those for training, in other sentences.
"""

import json
import operator
import random
from typing import Any

from openai import OpenAI

FUNCTIONS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}
DESCRIPTIONS = {"add": "a + b", "subtract": "a - b", "multiply": "a * b", "divide": "a / b"}
NUMBER = {"type": "integer", "minimum": 1, "maximum": 9999}


def record(*names: str) -> dict[str, Any]:
    properties = dict.fromkeys(names, NUMBER)
    return {"type": "object", "properties": properties, "required": list(names), "additionalProperties": False}


TOOLS: Any = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": record("a", "b")}}
    for name, text in DESCRIPTIONS.items()
]
ANSWER: Any = {"type": "json_schema", "json_schema": {"name": "answer", "schema": record("answer")}}


def solve(question: str, answer: int, base_url: str, api_key: str) -> float:
    chat = OpenAI(base_url=base_url, api_key=api_key).chat.completions
    messages: list[Any] = [{"role": "user", "content": question}]
    reply: Any = chat.create(model="solver", messages=messages, tools=TOOLS, tool_choice="required").choices[0].message
    messages.append(reply)
    for call in reply.tool_calls:
        arguments = json.loads(call.function.arguments)
        result = FUNCTIONS[call.function.name](arguments["a"], arguments["b"])
        messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{result:g}"})
    last = chat.create(model="solver", messages=messages, tools=TOOLS, tool_choice="none", response_format=ANSWER)
    return float(json.loads(last.choices[0].message.content or "")["answer"] == answer)


PHRASES = {
    "add": ["{a} plus {b}", "the sum of {a} and {b}", "{b} added to {a}"],
    "subtract": ["{a} minus {b}", "the difference between {a} and {b}", "{a} reduced by {b}"],
    "multiply": ["{a} times {b}", "the product of {a} and {b}", "{a} multiplied by {b}"],
    "divide": ["{a} divided by {b}", "the quotient of {a} and {b}", "{a} over {b}"],
}
TRAINING = ["What is {}?", "Find {}.", "Please work out {}.", "I need to know {}."]
HELD_OUT = ["Can you tell me {}?", "My homework asks for {}. Help me."]


def problems(count: int, held_out: bool = False) -> list[dict[str, Any]]:
    rng, rows = random.Random(held_out), []
    for index in range(count):
        tool = list(FUNCTIONS)[index % 4]
        a, b = rng.randrange(41 + held_out, 100, 2), rng.randint(11, 39)
        a *= b if tool == "divide" else 1
        question = rng.choice(HELD_OUT if held_out else TRAINING).format(rng.choice(PHRASES[tool]).format(a=a, b=b))
        rows.append({"question": question, "answer": int(FUNCTIONS[tool](a, b))})
    return rows

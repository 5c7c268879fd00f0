"""An agent on the `openai` client that solves word problems with a calculator. It imports nothing of flatgrpo.

The model picks a tool and its arguments, reads the result, and gives the answer. Both replies are structured output, so
it has no format to learn. The held-out problems have other wordings, names and things than those for training.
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


WORDINGS = {  # the last two of each are held out
    "add": [
        "{name} has {a} {things} and gets {b} more. How many are there now?",
        "{name} finds {a} {things} today and {b} tomorrow. How many is that altogether?",
        "There are {a} {things} in a box. {name} puts in another {b}. How many are in the box?",
        "{name} buys {a} red {things} and {b} blue ones. How many in total?",
        "{name} collected {a} {things}, and a friend brought {b} more. How many do they have together?",
        "A shelf holds {a} {things}. {name} adds {b}. What is the new total?",
    ],
    "subtract": [
        "{name} has {a} {things} and loses {b}. How many are left?",
        "{name} had {a} {things} and gave {b} away. How many remain?",
        "There are {a} {things} in a box. {name} takes out {b}. How many are in the box?",
        "{name} owns {a} {things} and sells {b} of them. How many are still there?",
        "{name} collected {a} {things}, but {b} broke. How many good ones are left?",
        "A shelf holds {a} {things}. {name} removes {b}. How many stay on it?",
    ],
    "multiply": [
        "{name} has {a} bags with {b} {things} in each. How many {things} is that?",
        "{name} makes {a} {things} a day for {b} days. How many is that altogether?",
        "There are {a} rows of {b} {things}. How many does {name} count?",
        "Each box holds {a} {things}. {name} buys {b} boxes. How many in total?",
        "{name} fills {a} baskets, each with {b} {things}. How many {things} are there?",
        "One pack has {a} {things}. How many are in the {b} packs of {name}?",
    ],
    "divide": [
        "{name} shares {a} {things} equally among {b} friends. How many does each get?",
        "{name} splits {a} {things} into {b} equal piles. How many are in one pile?",
        "There are {a} {things}. {name} packs them in boxes of {b}. How many boxes is that?",
        "{name} makes {a} {things} in {b} days. How many is that per day?",
        "{name} spreads {a} {things} evenly over {b} baskets. How many go into each?",
        "{name} hands out {a} {things} to {b} children, the same number to all. How many per child?",
    ],
}


def problems(count: int, held_out: bool = False) -> list[dict[str, Any]]:
    rng, rows = random.Random(held_out), []
    names = ["Ivan", "Rosa", "Ken"] if held_out else ["Anna", "Tom", "Mia", "Omar", "Lena", "Sam"]
    things = ["cups", "shells", "toys"] if held_out else ["apples", "coins", "books", "pens", "eggs", "cards"]
    for index in range(count):
        tool = list(FUNCTIONS)[index % 4]
        a, b = rng.randint(41, 99), rng.randint(11, 39)
        a *= b if tool == "divide" else 1
        wording = rng.choice(WORDINGS[tool][4:] if held_out else WORDINGS[tool][:4])
        question = wording.format(name=rng.choice(names), things=rng.choice(things), a=a, b=b)
        rows.append({"question": question, "answer": int(FUNCTIONS[tool](a, b))})
    return rows

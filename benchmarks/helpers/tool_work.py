"""The work "turns" of versus_trl.py: six turns, the first five of which call a tool with a long result."""

import random

TURNS, RESULT_TOKENS = 6, 128
CALL = '<tool_call>{"name": "fetch", "arguments": {}}</tool_call>'  # one token
START, END = "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %} <|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def fetch() -> str:
    """Fetch a page."""
    return " ".join(f"w{random.randrange(40000)}" for _ in range(RESULT_TOKENS))


def forced_token(place, length, turn, end):
    """The token at a place of a turn, or None for any word. The last three ids are CALL, START and END."""
    if place == length - 1:
        return end
    return end - 2 if place == length - 2 and turn < TURNS - 1 else None

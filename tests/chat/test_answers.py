"""A reward sees the answer, calls have ids, and the next context is the one that a server would give."""

import json

import pytest

from flatgrpo.chat.reasoning import answer_of
from flatgrpo.errors import UserError
from flatgrpo.rewards import exact_match, math_match

import chatty
import dialects
from dialects import HARMONY, QWEN_APART

GRADED = ["--rewards", '[{"name": "math_match"}, {"name": "exact_match"}]']
NO_TOOLS = ["--chat.tools", "[]", "--data.chat"]
WARM_UP = ["--data.messages_column", "talk", "--loss.primary.function", "sft"]
CALL = '<tool_call>{"name": "repeat", "arguments": {"text": "a", "times": 1}}</tool_call>'
ANALYSIS = r"<|channel|>analysis<|message|>\boxed{12}"
REASONED = [
    r"<think>Maybe \boxed{12}. No.</think>15",
    r"Maybe \boxed{12}. No.</think> 15",
    r"[THINK]\boxed{12}[/THINK]15",
    "<|channel>thought\n\\boxed{12}<channel|>15",
    f"{ANALYSIS}<|end|><|start|>assistant<|channel|>final<|message|>15",
]
UNFINISHED = [
    r"<think>Maybe \boxed{12}, but",
    r"<think>a</thought>\boxed{12}",
    r"<think>a</think>\boxed{12}<think>",
    "<|channel>thought\n\\boxed{12}",
    ANALYSIS,
]


def test_graders_that_are_called_directly_skip_the_reasoning():
    for grader in (math_match, exact_match):
        assert grader(REASONED * 2, ["15"] * 5 + ["12"] * 5) == [1] * 5 + [0] * 5
        assert grader(UNFINISHED, ["12"] * 5) == [0] * 5


def test_a_text_prompt_may_open_the_reasoning_a_few_words_before_its_end():
    assert answer_of("15", "Assistant: <think>\nLet me see.") == ""
    assert answer_of("15", "Use <think> tags.") == answer_of("15", "user: <think> is a tag\nassistant:") == "15"


@pytest.mark.parametrize("flags", [[], NO_TOOLS], ids=["tools", "none"])
@pytest.mark.parametrize(
    ("template", "turn", "score"),
    [
        (chatty.TEMPLATE, REASONED[0] + "</s>", 1),
        (chatty.TEMPLATE, REASONED[3] + "</s>", 1),
        (chatty.TEMPLATE, "<think>15</s>", 0),
        (QWEN_APART, REASONED[1] + "<|im_end|>", 1),
        (QWEN_APART, "15<|im_end|>", 0),  # the prompt has opened the reasoning
        (HARMONY, REASONED[4] + "<|return|>", 1),
        (HARMONY, "<|channel|>analysis<|message|>15<|return|>", 0),
    ],
    ids=range(7),
)
def test_a_turn_has_the_same_reward_with_and_without_tools(tmp_path, template, turn, score, flags):
    task = dialects.load(tmp_path, template, *GRADED, *flags, row={"prompt": "q", "answer": ["15"]})
    (row,) = chatty.play(task, [turn])
    assert (row["reward_math_match"], row["reward_exact_match"]) == (score, score)


@pytest.mark.parametrize(
    ("begun", "turn", "score"), [("<think>So", " 15", 0), ("<think>So", "</think>15", 1), ("It is ", "15", 1)]
)
def test_a_prompt_may_begin_the_reasoning_or_the_answer(tmp_path, begun, turn, score):
    prompt = [{"role": "user", "content": "q"}, {"role": "assistant", "content": begun}]
    task = dialects.load(tmp_path, chatty.TEMPLATE, *GRADED, *NO_TOOLS, row={"prompt": prompt, "answer": "15"})
    assert chatty.play(task, [turn + "</s>"])[0]["reward_exact_match"] == score


# It labels a result by the last call that has its id, and demands nine characters.
BY_ID = chatty.TEMPLATE.replace(
    '{{- m.role + ":" }}',
    '{{- m.role + ":" }}{% for x in messages %}{% for call in x.tool_calls or [] %}'
    '{{ raise_exception("id") if call.id | length != 9 }}'
    '{{ "(" + call.function.name + ")" if call.id == m.tool_call_id }}{% endfor %}{% endfor %}',
)


def test_each_result_is_paired_with_its_call_by_id(tmp_path):
    turn = f"<think>a</think>{CALL}{CALL.replace('repeat', 'show')}</s>"
    rows = chatty.play(dialects.load(tmp_path, BY_ID), [turn, "done</s>"])
    assert "tool:(repeat)a</s>\ntool:(show)Error" in rows[-1]["prompt"]

    talk = [{"role": "user", "content": "q"}, *json.loads(rows[0]["messages"])]
    for entry in (*talk[1]["tool_calls"], *talk[2:4]):
        assert entry.pop("id", None) or entry.pop("tool_call_id")
    task = dialects.load(tmp_path, BY_ID, *WARM_UP, row={"talk": talk})
    assert "tool:(repeat)a</s>\ntool:(show)Error" in task.tokenizer.decode(chatty.play(task, [])[-1]["input_ids"])


def test_a_template_that_never_shows_how_to_call_is_refused(tmp_path):
    silent = chatty.TEMPLATE.replace("m.tool_calls or []", "[]")
    with pytest.raises(UserError, match="would go unnoticed"):
        dialects.load(tmp_path, silent)
    told = dialects.load(tmp_path, silent, "--data.system_prompt", "Call as JSON in <tool_call> tags.")
    assert chatty.play(told, [f"{CALL}</s>", "done</s>"])[0]["tool_calls"] == 1


# It trims content, and ends each call with a line break.
BREAKING = QWEN_APART.replace("</tool_call>{% endfor %}", "</tool_call>\n{% endfor %}")


def test_a_call_written_as_the_template_would_stays_in_one_row(tmp_path):
    call = "<function=repeat>\n<parameter=text>\na\n</parameter>\n<parameter=times>\n1\n</parameter>\n</function>"
    script = [f"why\n</think>\n\n{x}<|im_end|>" for x in (f"<tool_call>\n{call}\n</tool_call>\n", "done")]
    (row,) = chatty.play(dialects.load(tmp_path, BREAKING), script)
    assert (row["tool_calls"], row["tool_errors"]) == (1, 0)


def test_reasoning_that_the_prompt_opened_is_dropped_from_the_history_without_tools_too(tmp_path):
    task = dialects.load(tmp_path, QWEN_APART, *NO_TOOLS, "--chat.environment", f"{tmp_path}/functions.py:again")
    rows = chatty.play(task, ["Hm.\n</think>\nFour.<|im_end|>"] * 2)
    assert "assistant\nFour.<|im_end|>" in rows[1]["prompt"] and "Hm." not in rows[1]["prompt"]


def test_a_tool_gets_the_enum_member_that_its_hint_names(tmp_path):
    (tmp_path / "move.py").write_text(
        "import enum\nWay = enum.Enum('Way', {'UP': 'up'}, type=str)\n"
        "def move(ways: list[Way], far: float) -> str:\n"
        '    """Move.\n\n    Args:\n        ways: A.\n        far: B.\n    """\n'
        "    return f'{ways[0].name} {far}'"
    )
    task = dialects.load(tmp_path, chatty.TEMPLATE, "--chat.tools", json.dumps([f"{tmp_path}/move.py:move"]))
    call = '<tool_call>{"name": "move", "arguments": {"ways": ["up"], "far": 3}}</tool_call>'
    assert chatty.answers(task, call)[1][0]["content"] == "UP 3"


TURNS = "{% for m in messages %}{{ m.role }}:BEFORE{{ m.content }}</s>{% endfor %}"
TURNS += "{{ 'assistant:OPENING' if add_generation_prompt }}"
EMPTY_THOUGHT = TURNS.replace("BEFORE", "").replace("OPENING", "<|channel>thought<channel|>")


@pytest.mark.parametrize(
    ("template", "context", "text"),
    [
        (EMPTY_THOUGHT, "user:q</s>assistant:<|channel>thought<channel|>", "Four.</s>"),
        (
            TURNS.replace("BEFORE", "{{ '<think></think>' if m.role == 'assistant' }}").replace("OPENING", "<think>\n"),
            "user:q</s>assistant:<think>\n",
            "</think>Four.</s>",
        ),
        (
            TURNS.replace("BEFORE", "{{ 'Be kind. ' if m.role == 'user' and loop.last }}").replace("OPENING", ""),
            "user:Be kind. q</s>assistant:",
            "Four.</s>",
        ),
    ],
    ids=["empty thought", "open thought", "system prompt"],
)
def test_a_warm_up_trains_the_answer_after_the_generation_prompt(tmp_path, template, context, text):
    talk = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "Four."}]
    task = dialects.load(tmp_path, template, *NO_TOOLS, *WARM_UP, row={"talk": talk})
    assert dialects.turns(chatty.play(task, []), task.tokenizer) == [(context, text)]


def test_reasoning_that_a_template_has_no_place_for_gets_advice_that_works(tmp_path):
    talk = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "Four.", "reasoning_content": "why"}]
    template = EMPTY_THOUGHT.replace("{{ m.content }}", "{{ m.reasoning_content if m.tool_calls }}{{ m.content }}")
    with pytest.raises(UserError, match="Remove it from the data, or turn thinking on"):
        dialects.load(tmp_path, template, *NO_TOOLS, *WARM_UP, row={"talk": talk})

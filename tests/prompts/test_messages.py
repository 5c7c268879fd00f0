"""Chat data as people have it. What is expected comes from transformers' own rendering of the clean form."""

import csv
import json
import math

import datasets
import pandas as pd
import pytest

from flatgrpo import supervised
from flatgrpo.config import Config
from flatgrpo.errors import UserError

import chatty
import sourcing

TEMPLATE = """{{ bos_token }}{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages if m.role != "developer" %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% endif %}
{%- if "tool_calls" in m %}[{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}]{% endif %}
{{- eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""


def said(role, content="", **more):
    return {"role": role, "content": content} | more


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def schema(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "number"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def conversation(name, arguments):
    turn = said("assistant", tool_calls=[call(name, arguments)])
    return [
        said("system", "be so"),
        said("user", "q"),
        turn,
        said("tool", "3"),
        said("assistant", "a"),
        said("user", "r"),
    ]


CLEAN = [
    {"prompt": conversation("weigh", {"grams": 5, "of": {"x": 1}}), "tools": [schema("weigh", "grams")]},
    {"prompt": conversation("pour", {"cups": 2}), "tools": [schema("pour", "cups")]},
    {"prompt": conversation("weigh", {"grams": 2.5, "of": {"y": "é"}}), "tools": [schema("weigh", "grams")]},
    {"prompt": [said("user", "Add 2 and 3.")], "tools": None},
]


def as_logged(row):
    """As OpenAI's API has it: content in parts or null, arguments as JSON text, and keys that hold nothing."""
    logged = []
    for m in row["prompt"]:
        parts = [{"type": "text", "text": text} for text in (m["content"][:2], m["content"][2:])]
        calls = [call(c["function"]["name"], json.dumps(c["function"]["arguments"])) for c in m.get("tool_calls", ())]
        role = m["role"].replace("system", "developer")
        logged.append(said(role, parts if m["content"] else None, tool_calls=calls, refusal=None))
    return {"prompt": logged, "tools": row["tools"] and json.dumps(row["tools"])}


def save(rows, path):
    if path.suffix == ".parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    elif path.name == "pandas.csv":
        pd.DataFrame(rows).to_csv(path)
    elif path.name == "json.csv":
        with path.open("w") as file:
            cells = [[x if isinstance(x, str | None) else json.dumps(x) for x in row.values()] for row in rows]
            csv.writer(file).writerows([rows[0], *cells])
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        path.with_name("p.py").write_text(f"def rows():\n    return {rows!a}")
    return str(path)


def load(tmp_path, rows, name="p.jsonl", template=TEMPLATE, vocab_size=None, **data):
    config = Config(model={"name": "x"}, data={"path": save(rows, tmp_path / name)} | data)
    tokenizer = chatty.make_tokenizer(template)
    (loaded,) = sourcing.sources(config, tokenizer, vocab_size=vocab_size)
    if config.data.messages_column:
        supervised.check(loaded, stop=[])
    else:
        loaded.check()
    return loaded


def texts(tmp_path, rows, **options):
    return [prompt.text for prompt in load(tmp_path, rows, **options).take(range(len(rows)))]


@pytest.mark.parametrize("logged", [False, True])
@pytest.mark.parametrize("name", ["p.jsonl", "p.parquet", "p.py:rows", "pandas.csv", "json.csv"])
def test_a_conversation_has_the_same_tokens_from_every_source_as_a_prompt_and_as_an_example(tmp_path, name, logged):
    rows, tokenizer = list(map(as_logged, CLEAN)) if logged else CLEAN, chatty.make_tokenizer(TEMPLATE)

    def expected(messages, row, **options):
        return tokenizer.apply_chat_template(messages, tools=row["tools"], return_dict=False, **options)

    taken = load(tmp_path, rows, name).take(range(4))
    assert [p.ids for p in taken] == [expected(row["prompt"], row, add_generation_prompt=True) for row in CLEAN]
    assert [prompt.content for prompt in taken] == [row["prompt"] for row in CLEAN]  # as rewards get it
    source = load(tmp_path, rows, name, messages_column="prompt", bad_prompts="skip")
    for index, row in enumerate(CLEAN[:3]):
        assert [x.input_ids.tolist() for x in supervised.samples(source, index, [])] == [
            expected(row["prompt"][:-1], row)
        ]


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        (said("assistant", None, function_call={"name": "f", "arguments": ""}), [call("f", {})]),
        (said("assistant", tool_calls=[{"arguments": {"a": 1}, "name": "f"}]), [call("f", {"a": 1})]),
        (said("assistant", tool_calls=json.dumps([call("f", '{"a": null}')])), [call("f", {"a": None})]),
        (said("function", "3"), said("tool", "3")),
        (said("tool", {"type": "fruit", "n": 3}), said("tool", '{"type": "fruit", "n": 3}')),
        (said("tool", ["a", "b"]), said("tool", '["a", "b"]')),
        (said("tool", [{"type": "video", "title": "a"}]), said("tool", '[{"type": "video", "title": "a"}]')),
        (said("tool", {"type": "text", "text": "a", "p": 3}), said("tool", '{"type": "text", "text": "a", "p": 3}')),
        (
            said("assistant", [{"type": "thinking", "thinking": "hm"}, "4"]),
            said("assistant", "4", reasoning_content="hm"),
        ),
        (said("assistant", 42), said("assistant", "42")),
        (said("assistant", ["a", {"type": "output_text", "text": "b", "image": None}]), said("assistant", "ab")),
    ],
)
def test_other_spellings_of_a_message_come_to_the_same(tmp_path, given, clean):
    clean = said("assistant", tool_calls=clean) if isinstance(clean, list) else clean
    (prompt,) = load(tmp_path, [{"prompt": [said("user", "q"), given, said("user", "r")]}]).take([0])
    assert prompt.content[1] == clean


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %};{% endfor %}", "q;a;"),
        (
            "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ '>' + c.function.arguments }}"
            "{% endfor %};{% endfor %}",
            'q;a>{"city": "Rome"};3;',
        ),
    ],
)
def test_a_template_that_reads_only_parts_or_only_json_text_gets_those(tmp_path, template, expected):
    turn = [said("assistant", "a", tool_calls=[call("f", {"city": "Rome"})]), said("tool", "3")]
    messages = [said("user", "q"), *(turn if ">" in expected else [said("user", "a")])]
    assert texts(tmp_path, [{"prompt": messages}], template=template) == [expected]


NO_SYSTEM = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("row", "template", "cause"),
    [
        ({"prompt": [said("user", [{"type": "image_url", "image_url": "x"}])]}, TEMPLATE, "not text.*image_url"),
        ({"prompt": [said("tool", [{"type": "image"}])]}, TEMPLATE, "not text"),
        ({"prompt": conversation("f", '{"a": ')}, TEMPLATE, "arguments of f are written as text that cannot be read"),
        ({"prompt": conversation("f", "[1]")}, TEMPLATE, "Give them by name"),
        ({"prompt": [said("assistant", tool_calls=[{"id": "1"}])]}, TEMPLATE, 'Give it a "name"'),
        ({"prompt": "[{'role': 'user', 'content': 'a'}\n {'role': 'user', 'content': 'b'}]"}, TEMPLATE, "json.dumps"),
        ({"prompt": '[{"role": "user", "content": "cut of'}, TEMPLATE, "cannot be read"),
        ({"prompt": "[{'role': 'user', 'content': print('run')}]"}, TEMPLATE, "cannot be read"),
        ({"prompt": '[{"from": "human", "value": "a"}]'}, TEMPLATE, "must be a list of"),
        (
            {"prompt": [said("user", "a")], "tools": [{"size": 3}]},
            TEMPLATE,
            "not a list of JSON schemas.*data.tools_column",
        ),
        (
            {"prompt": [said("user", "a")], "tools": [schema("weigh", "x")]},
            NO_SYSTEM,
            'does not tell the model about the tool "weigh"',
        ),
        ({"prompt": [said("system", "s"), said("user", "q")]}, NO_SYSTEM, 'leaves out messages of the role "system"'),
        ({"prompt": conversation("f", {})[1:]}, NO_SYSTEM, "leaves out tool_calls"),
    ],
    ids=range(13),
)
def test_what_cannot_be_understood_is_refused_by_row(tmp_path, row, template, cause):
    with pytest.raises(UserError, match=f"p.jsonl, row 2.*{cause}"):
        load(tmp_path, [{"prompt": "fine"}, row], template=template)


def test_text_that_only_looks_like_messages_or_tools_stays_what_it_is(tmp_path):
    asked = ['[{"role": "user", "content": "hi"}] Sum this chat up.', '[{"role": "admin", "name": "x"}]', "c"]
    rows = [{"prompt": text, "tools": tools} for text, tools in zip(asked, ["hammer", ["saw"], math.nan], strict=True)]
    assert texts(tmp_path, rows) == asked


def test_a_text_prompt_gets_its_tools_only_as_a_chat_and_a_bare_schema_is_wrapped(tmp_path, capsys):
    rows = [{"prompt": "a", "tools": [schema("f", "x")["function"]]}]
    assert texts(tmp_path, rows) == ["a"] and "set data.chat" in capsys.readouterr().out
    assert texts(tmp_path, rows, chat=True) == [f"<s>{json.dumps(schema('f', 'x'))}user:a</s>assistant:"]
    assert texts(tmp_path, rows, chat=True, tools_column="") == ["<s>user:a</s>assistant:"]


def test_a_rows_tools_stand_beside_the_runs_in_every_turn(tmp_path):
    config = chatty.write_config(tmp_path)
    save([{"prompt": "q", "answer": "a", "tools": [schema("weigh", "grams")]}], tmp_path / "prompts.jsonl")
    contexts = [context for row in chatty.roll_out(config) for context, _ in chatty.turns(row)]
    assert len(contexts) > 24 and all(context.startswith("<s>[weigh][add]user:q") for context in contexts)


@pytest.mark.parametrize(
    ("text", "cause"), [("a \ud83d b", r"holds half of a character \('\\ud83d'\)"), ("ab", "holds the token ab, for")]
)
def test_a_prompt_that_the_tokenizer_or_the_model_cannot_read_is_bad(tmp_path, text, cause):
    small = chatty.PIECES.index("ab")
    rows = [{"prompt": prompt, "chat": [said("user", prompt), said("assistant", "c")]} for prompt in ("c", text)]
    with pytest.raises(UserError, match=f"1 unreadable; first at row 2. The prompt of row 2 {cause}.*bad_prompts"):
        load(tmp_path, rows, vocab_size=small)
    assert texts(tmp_path, rows, vocab_size=small, bad_prompts="skip") == ["c"]
    with pytest.raises(UserError, match=f"row 2: it {cause}.*bad_prompts"):
        load(tmp_path, rows, vocab_size=small, messages_column="chat")


def test_a_row_that_lacks_a_column_of_the_template_is_bad_and_an_empty_text_is_not(tmp_path, capsys):
    rows = [{"prompt": "a", "hint": math.nan}, {"prompt": "b"}, {"prompt": math.nan}, {"prompt": "c", "hint": ""}]
    with pytest.raises(UserError, match=r'row 1 has no "hint", which data\.prompt_template needs'):
        texts(tmp_path, rows, prompt_template="{prompt}{hint}")
    assert texts(tmp_path, rows, bad_prompts="skip", prompt_template="{prompt}{hint}") == ["c"]
    assert "2 unreadable, 1 empty; first at row 1" in capsys.readouterr().out

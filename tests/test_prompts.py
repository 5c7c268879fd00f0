import json

import datasets
import pytest

import prompts
import tables
from config import Config, Source
from utils import UserError, load_function

import tiny

ROWS = [{"prompt": "a, b", "answer": "007"}, {"prompt": "é\nx", "answer": "NA"}]


def take(tmp_path, values, tokenizer=None, **data):
    (tmp_path / "p.jsonl").write_text("".join(json.dumps({"prompt": value, "gold": 1}) + "\n" for value in values))
    config = Config(model={"name": "x"}, data={"path": str(tmp_path / "p.jsonl")} | data)
    return prompts.take(prompts.load(config, "data", tokenizer or tiny.make_tokenizer(), None), range(len(values)))


@pytest.mark.parametrize("name", ["p.jsonl", "p.JSON", "p.csv", "p.tsv", "p.parquet", "saved", "files", "p.py:rows"])
def test_every_kind_of_source_gives_the_same_rows(tmp_path, name):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_json(tmp_path / "p.jsonl")
    dataset.to_parquet(tmp_path / "p.parquet")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    (tmp_path / "files").mkdir()
    dataset.to_parquet(tmp_path / "files" / "train.parquet")
    (tmp_path / "p.JSON").write_text(json.dumps(ROWS))
    (tmp_path / "p.csv").write_text('\ufeffprompt,answer\r\n"a, b",007\r\n\r\n"é\nx",NA\r\n', newline="")
    (tmp_path / "p.tsv").write_text('prompt\tanswer\na, b\t007\n"é\nx"\tNA\n')
    (tmp_path / "p.py").write_text(f"def rows():\n    yield from {ROWS}")
    assert tables.load(Source(path=str(tmp_path / name)), "data").to_list() == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.jsonl", '{"prompt": "a, b", "answer": "2024-03-01"}\n\n'),
        ("p.json", '[{"prompt": "a, b", "answer": "2024-03-01"}]'),
        ("p.csv", ";;\nprompt ; answer;\na, b;2024-03-01;\n;;\n"),
    ],
)
def test_text_keeps_its_spelling(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert tables.load(Source(path=str(tmp_path / name)), "data").to_list() == [
        {"prompt": "a, b", "answer": "2024-03-01"}
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prompt,answer\na, b,1", "line 2 has 3 cells"),
        ("prompt,prompt\na,b", "two columns"),
        ('prompt,answer\na,"1\nb,2', "unexpected end of data"),
        ("prompt,answer\n", "no rows"),
    ],
)
def test_an_ambiguous_csv_is_refused(tmp_path, text, cause):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        tables.load(Source(path=str(tmp_path / "p.csv")), "data")


def test_a_typed_header_may_have_capitals_and_spaces(tmp_path):
    (tmp_path / "p.csv").write_text('Prompt, ANSWER\n"a, b", 007\n')
    config = Config(model={"name": "x"}, data={"path": str(tmp_path / "p.csv")})
    (prompt,) = prompts.take(prompts.load(config, "data", tiny.make_tokenizer(), None), [0])
    assert (prompt.text, prompt.columns) == ("a, b", {"answer": "007"})


def test_held_out_prompts_never_default_to_the_train_split(tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    with pytest.raises(UserError, match=r'no split "test". Its splits: train. Set eval.split'):
        tables.load(Source(path=str(tmp_path / "saved")), "eval")


@pytest.mark.parametrize("wrap", ["<s> $A", "<s> $A </s>"])
def test_a_prompt_has_exactly_one_start_token_and_no_end_token(tmp_path, wrap):
    tokenizer = tiny.make_tokenizer(wrap)
    assert [prompt.ids for prompt in take(tmp_path, ["cd", "<s>cd"], tokenizer)] == [[1, 5, 6]] * 2
    (chat,) = take(tmp_path, [[{"role": "user", "content": "cd"}]], tokenizer)
    assert tokenizer.decode(chat.ids) == "<s>user: cd\nassistant:"


def test_a_tokenizer_without_a_start_token_gets_none(tmp_path):
    assert take(tmp_path, ["cd"], tiny.make_tokenizer("$A"))[0].ids == [5, 6]


def test_text_becomes_a_chat_with_the_system_prompt_and_template_options(tmp_path):
    options = dict(system_prompt="be {x}", chat_template_kwargs={"mood": "!"}, answer_column="gold")
    (prompt,) = take(tmp_path, ["{{ hi }}"], **options)
    assert prompt.text == "<s>system: be {x}\nuser: {{ hi }}\nassistant:!"
    assert prompt.content[1] == {"role": "user", "content": "{{ hi }}"} and prompt.columns == {"gold": 1, "answer": 1}


def test_a_last_message_from_the_assistant_is_continued(tmp_path):
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "so"}]
    assert take(tmp_path, [messages])[0].text == "<s>user: q\nassistant: so"


@pytest.mark.parametrize(
    ("values", "cause"), [(["a", " "], "row 2: the prompt is empty"), ([5], "row 1: the prompt must be text")]
)
def test_a_bad_prompt_is_named_by_its_row(tmp_path, values, cause):
    with pytest.raises(UserError, match=cause):
        take(tmp_path, values)


def test_each_epoch_is_a_new_shuffle_of_all_rows():
    seen = [row for step in range(10) for row in prompts.order(15, 0, step, 3)]
    assert sorted(seen[:15]) == sorted(seen[15:]) == list(range(15)) and seen[:15] != seen[15:]
    assert prompts.order(15, 1, 0, 15) != seen[:15]


def test_the_quickstarts_answers_are_right_and_its_held_out_facts_are_new():
    training, held_out = (load_function(f"{tiny.ROOT}/examples/facts.py:{n}", "")() for n in ("training", "held_out"))
    for row in held_out:
        assert f"{row['prompt'].split()[-3]} lives in {row['answer']}" in row["prompt"]
    known, new = ({frozenset(row["prompt"].split(". ")[:3]) for row in rows} for rows in (training, held_out))
    assert len(new) == 300 and not known & new

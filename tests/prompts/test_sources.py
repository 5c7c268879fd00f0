import json

import datasets
import pytest

from flatgrpo.config import Config, Source
from flatgrpo.errors import UserError
from flatgrpo.prompts.curriculum import Curriculum
from flatgrpo.rewards import exact_match
from flatgrpo.user_code import load_function

import sourcing
import tiny

ROWS = [{"prompt": "a, b", "answer": "007"}, {"prompt": "é\nx", "answer": "NA"}]


def take(tmp_path, values, tokenizer=None, **data):
    (tmp_path / "p.jsonl").write_text("".join(json.dumps({"prompt": value, "gold": 1}) + "\n" for value in values))
    config = Config(model={"name": "x"}, data={"path": str(tmp_path / "p.jsonl")} | data)
    return sourcing.sources(config, tokenizer)[0].take(range(len(values)))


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
    assert list(sourcing.rows(Source(path=str(tmp_path / name)), "data")) == ROWS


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
    assert list(sourcing.rows(Source(path=str(tmp_path / name)), "data")) == [
        {"prompt": "a, b", "answer": "2024-03-01"}
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prompt,answer\na, b,1", "line 2: it has 3 cells"),
        ("prompt,prompt\na,b", "two columns"),
        ('prompt,answer\na,"1\nb,2', "unexpected end of data"),
        ("prompt,answer\n", "no rows"),
        ("", "no rows"),
        ("prompt,answer\na,1\n2 rows", "line 3: it has 1 cells"),
    ],
)
def test_an_ambiguous_csv_is_refused(tmp_path, text, cause):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        sourcing.rows(Source(path=str(tmp_path / "p.csv")), "data")


def test_a_typed_header_may_have_capitals_and_spaces(tmp_path):
    (tmp_path / "p.csv").write_text('Prompt, ANSWER\n"a, b", 007\n')
    config = Config(model={"name": "x"}, data={"path": str(tmp_path / "p.csv")})
    (prompt,) = sourcing.sources(config)[0].take([0])
    assert (prompt.text, prompt.columns["answer"]) == ("a, b", "007")


def test_held_out_prompts_never_default_to_the_train_split(tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    with pytest.raises(UserError, match=r'no split "test". Its splits: train. Set eval.split'):
        sourcing.rows(Source(path=str(tmp_path / "saved")), "eval")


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
    assert prompt.content[1] == {"role": "user", "content": "{{ hi }}"}
    assert prompt.columns == {"gold": 1, "answer": 1}


def test_a_last_message_from_the_assistant_is_continued(tmp_path):
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "so"}]
    assert take(tmp_path, [messages])[0].text == "<s>user: q\nassistant: so"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["a", " ", None], "2 empty; first at row 2"),
        ([[{"role": "system", "content": "a"}, {"role": "user", "content": ""}]], "1 empty"),
        ([5], "row 1: .*a prompt must be text or such a list, not 5"),
        ([[{"role": "human", "content": "a"}]], 'row 1 has the role "human"'),
    ],
)
def test_a_bad_prompt_is_named_by_its_row(tmp_path, values, cause):
    with pytest.raises(UserError, match=cause):
        take(tmp_path, values)


def load(tmp_path, name, text, context=None, **data):
    (tmp_path / name).write_text(text)
    config = Config(model={"name": "x"}, data={"path": str(tmp_path / name)} | data, infer={"max_new_tokens": 4})
    return sourcing.sources(config, context=context)[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", "Exported on 1 May, 2024\n\nPrompt;Answer\na, b;1.50\nPrompt;Answer\n"),
        ("p.csv", "sep=|\nprompt|answer\na, b|1.50"),
        ("p.csv", ',prompt,answer,,\r0,"a, b",1.50\r'),
        ("p.tsv", 'prompt,answer\n"a, b",1.50'),
        ("p.json", '\ufeff[\n  {\n    "PROMPT": "a, b",\n    "answer": 1.50\n  }\n]\n'),
        ("p.jsonl", '\n{\n  "prompt": "a, b",\n  "answer": 1.50\n}'),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, text):
    loaded = load(tmp_path, name, text)
    assert [(p.text, str(p.columns["answer"])) for p in loaded.take(range(len(loaded)))] == [("a, b", "1.50")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b",}', "line 3, column"),
        (b'["a", "b"]', "line 1, column 2: Expecting an object"),
        (b'[{"prompt": "a"},', "Is the file complete"),
        ('{"prompt": "é"}'.encode("cp1252"), "Save it as UTF-8"),
        ('{"prompt": "é"}'.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_broken_json_file_is_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "p.json").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        sourcing.rows(Source(path=str(tmp_path / "p.json")), "data")


def test_json_answers_keep_their_own_type_and_spelling(tmp_path):
    spellings = ["1.50", "18", '"007"', "1e3", "12345678901234567890123", "true"]
    loaded = load(tmp_path, "p.jsonl", "".join(f'{{"prompt": "a", "answer": {text}}}\n' for text in spellings))
    answers = [prompt.columns["answer"] for prompt in loaded.take(range(6))]
    assert answers == [1.5, 18, "007", 1000, 12345678901234567890123, True] and type(answers[1]) is int
    for completions, reward in (([text.strip('"') for text in spellings], 1), (["1.5", "18.0", "7", *"abc"], 0)):
        assert exact_match(completions, answers) == [reward] * 6


def test_csv_files_in_a_folder_keep_their_spelling_and_their_split(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.csv").write_text("prompt,answer\na,007\n")
    (tmp_path / "set" / "test.csv").write_text("prompt,answer\nb,1.50\n")
    source = Source(path=str(tmp_path / "set"))
    assert [list(sourcing.rows(source, section)["answer"]) for section in ("data", "eval")] == [["007"], ["1.50"]]


def test_a_column_that_first_appears_far_down_is_kept(tmp_path):
    loaded = load(tmp_path, "p.jsonl", '{"prompt": "a"}\n' * 2000 + '{"prompt": "b", "answer": 3}')
    assert [prompt.columns["answer"] for prompt in loaded.take([0, 2000])] == [None, 3]


def test_verls_parquet_needs_no_settings(tmp_path):
    row = {"prompt": [{"role": "User", "content": "q"}], "data_source": "sums", "extra_info": {"index": 3}}
    datasets.Dataset.from_list([row | {"reward_model": {"ground_truth": "07"}}]).to_parquet(tmp_path / "p.parquet")
    config = Config(model={"name": "x"}, data={"path": str(tmp_path / "p.parquet")})
    (prompt,) = sourcing.sources(config)[0].take([0])
    assert prompt.text == "<s>user: q\nassistant:"
    assert prompt.columns.items() >= {"answer": "07", "data_source": "sums", "extra_info": {"index": 3}}.items()


def test_a_template_fills_in_columns_and_other_braces_stay_text(tmp_path):
    text = '{"Question": "is {n} {0}?", "n": 1.50, "answer": "secret"}'
    template = r'{question} {n} \boxed{} \boxed{answer} \boxed{{}} {{n}} {"a": 1}'
    (prompt,) = load(tmp_path, "p.jsonl", text, prompt_template=template).take([0])
    assert prompt.text == r'is {n} {0}? 1.50 \boxed{} \boxed{answer} \boxed{} {n} {"a": 1}'
    with pytest.raises(UserError, match=r'no column "qestion". Its columns: Question, n, answer. Fix data.prompt_t'):
        load(tmp_path, "p.jsonl", text, prompt_template="{qestion}")
    with pytest.raises(UserError, match="names no column"):
        load(tmp_path, "p.jsonl", text, prompt_template="{{ question }}")


def test_a_template_rewrites_the_users_last_message_and_does_not_hide_an_empty_one(tmp_path):
    messages = [{"role": role, "content": "q"} for role in ("user", "assistant", "user")]
    (prompt,) = take(tmp_path, [messages, ""], prompt_template="so {prompt}?", bad_prompts="skip")
    assert prompt.text == "<s>user: q\nassistant: q\nuser: so q?\nassistant:"


def test_bad_prompts_are_counted_before_the_run_even_far_down_a_large_file(tmp_path, capsys):
    rows = ["cd,1"] * 30_000
    rows[20_000:20_005] = ["c" * 12 + ",1", ",1", "c" * 11 + ",", "c" * 50 + ",1", " ,1"]  # 11 and BOS just fit
    text = "prompt,answer\n" + "\n".join(rows)
    counted = "2 empty, 2 too long; first at row 20001. The prompt of row 20004 is too long: 51 tokens"
    with pytest.raises(UserError, match=f"{counted}.*data.bad_prompts"):
        load(tmp_path, "p.csv", text, context=16).check()
    load(tmp_path, "p.csv", text, context=16, bad_prompts="skip").check()
    printed = capsys.readouterr().out
    assert counted in printed and "only the" not in printed


def test_a_check_that_could_not_tokenise_every_long_prompt_says_so(tmp_path, capsys):
    load(tmp_path, "p.csv", "prompt\n" + "abababab\n" * 10_001, context=10).check()
    assert "only the 10,000 longest" in capsys.readouterr().out


def test_skipped_prompts_get_stand_ins_that_follow_from_the_place_alone(tmp_path):
    text = "prompt,n\n" + "".join(f"{['cd', '', 'c' * 20][n % 3]},{n}\n" for n in range(12))
    loaded = load(tmp_path, "p.csv", text, context=16, bad_prompts="skip")
    config = Config(model={"name": "x"}, infer={"prompts_per_step": 24})
    drawn = [row for _, row in sourcing.drawn(config, [loaded], step=0)]
    assert len(drawn) == 24 and set(drawn[:12]) == set(drawn[12:]) == {0, 3, 6, 9}
    again = Curriculum(config, [load(tmp_path, "p.csv", text, context=16, bad_prompts="skip")])
    assert [prompt.id for prompt in again.prompts(again.pick(0)[23:0:-2])] == drawn[23:0:-2]
    hopeless = load(tmp_path, "p.csv", text, context=5, bad_prompts="skip")
    with pytest.raises(UserError, match="No prompt is left"):
        hopeless.check()
    with pytest.raises(UserError, match="all 12 prompts tried"):
        sourcing.drawn(config, [hopeless], step=0)


def test_each_epoch_is_a_new_shuffle_of_all_rows(tmp_path):
    source = load(tmp_path, "p.csv", "prompt\n" + "a\n" * 15)

    def order(seed):
        config = Config(model={"name": "x"}, seed=seed, infer={"prompts_per_step": 3})
        return [row for step in range(10) for _, row in sourcing.drawn(config, [source], step)]

    seen = order(seed=0)
    assert sorted(seen[:15]) == sorted(seen[15:]) == list(range(15)) and seen[:15] != seen[15:]
    assert order(seed=1)[:15] != seen[:15]


def test_the_quickstarts_answers_are_right_and_its_held_out_facts_are_new():
    training, held_out = (load_function(f"{tiny.ROOT}/examples/facts.py:{n}", "")() for n in ("training", "held_out"))
    for row in held_out:
        assert f"{row['prompt'].split()[-3]} lives in {row['answer']}" in row["prompt"]
    known, new = ({frozenset(row["prompt"].split(". ")[:3]) for row in rows} for rows in (training, held_out))
    assert len(new) == 300 and not known & new

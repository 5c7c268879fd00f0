"""Splits, rows that are in both sets, and what is known of the data before the first step."""

import json

import datasets
import pytest

from flatgrpo.config import load_config
from flatgrpo.errors import UserError
from flatgrpo.files import write_json
from flatgrpo.runs import migrate

import chatty
import tiny

ROWS = [{"prompt": "a" * (n + 1), "answer": "a", "Split": "test" if n % 4 == 0 else "Train"} for n in range(20)]
GRADED = ["--rewards", '[{"name": "exact_match"}, {"name": "length"}]']


@pytest.fixture
def load(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = tiny.write_config(tmp_path, model_folder())
    return lambda flags, *more: chatty.load_task(config, *flags.split(), *more)


def write(path, rows):
    with open(path, "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def rows_of(sources):
    return [prompt.row for source in sources for prompt in source.take(range(len(source)))]


@pytest.mark.parametrize("path", ["p.jsonl", "p.parquet", "saved", "d", "p.py:whole", "p.py:by_name"])
def test_a_split_is_honoured_by_column_slice_or_argument(load, tmp_path, path):
    write("p.jsonl", ROWS)
    (tmp_path / "d").mkdir()
    write("d/all.jsonl", ROWS)
    datasets.Dataset.from_list(ROWS).to_parquet("p.parquet")
    datasets.Dataset.from_list(ROWS).save_to_disk("saved")
    (tmp_path / "p.py").write_text(
        f"def whole():\n    return {ROWS}\n"
        "def by_name(split='train'):\n"
        "    return [{'prompt': x['prompt']} for x in whole() if x['Split'].lower() == split]"
    )
    both = f"--data.path {path} --eval.path {path}"
    for flags in (both, f"{both} --data.split train --eval.split test"):
        task = load(flags)
        assert [len(prompt.content) for prompt in task.held_out[0].take(range(5))] == [1, 5, 9, 13, 17]
        assert (len(task.train[0]), len(task.held_out[0]), task.sets_in_training) == (15, 5, [])
    task = load(f"{both} --data.split train[:80%] --eval.split train[-3:]")
    assert (len(task.train[0]), len(task.held_out[0]), task.sets_in_training) == (12, 3, [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.split validation", 'no splits, so none is "validation"'),
        ("--data.split train[:x]", "Write one slice"),
        ("--data.split train[:0]", "no rows in the split"),
        ("--eval.path prompts.jsonl --eval.split test", 'the same prompts as "train" and as "test"'),
        ("--eval.path p.jsonl --eval.split dev", 'no split "dev". Its splits: test, train'),
    ],
)
def test_a_split_that_cannot_be_honoured_is_refused(load, tmp_path, flags, message):
    write("p.jsonl", ROWS)
    with pytest.raises(UserError, match=message):
        load(flags, "--data.path", "prompts.jsonl")


def test_held_out_prompts_leave_training_in_whatever_form_they_are_there(load, tmp_path, capsys):
    (tmp_path / "d").mkdir()
    write("d/all.jsonl", [{"prompt": text} for text in ("a", "b  c", "d", "e")])
    write("d/holdout.jsonl", [{"prompt": "b c "}, {"prompt": "f"}])
    write("chat.jsonl", [{"q": [{"role": role, "content": "d"} for role in ("system", "user")], "answer": "other"}])
    sets = [{"name": "x", "path": "d/holdout.jsonl"}, {"name": "y", "path": "chat.jsonl", "prompt_column": "q"}]
    sets[1]["prompt_template"] = ""
    task = load(
        "--data.path d --eval.max_prompts 1 --eval.sets", json.dumps(sets), "--data.prompt_template", "so {prompt}"
    )
    assert rows_of(task.train) == [0, 3] and task.train[0].where(1) == "d, row 4" and not task.sets_in_training
    assert capsys.readouterr().out.count("d: 4 rows are also held out, and are left out of training.") == 1


def test_a_question_in_the_system_message_tells_rows_apart(load):
    rows = [{"prompt": [{"role": "system", "content": text}, {"role": "user", "content": "go"}]} for text in "abcde"]
    write("train.jsonl", rows[:4])
    write("held.jsonl", rows[3:])
    assert rows_of(load("--data.path train.jsonl --eval.path held.jsonl").train) == [0, 1, 2]


def test_the_very_same_rows_are_labelled_and_an_environments_rows_count_whole(load, tmp_path):
    write("p.jsonl", [{"prompt": "a"}, {"prompt": ""}])
    assert load("--data.path p.jsonl --eval.path p.jsonl --data.bad_prompts skip").sets_in_training == [""]
    (tmp_path / "game.py").write_text("class Game:\n    def reset(self, seed):\n        return 'a'")
    write("train.jsonl", [{"prompt": "a", "seed": seed, "id": 7} for seed in range(4)])
    (tmp_path / "held.csv").write_text("prompt,seed\na,2\na,9")
    task = load("--data.path train.jsonl --eval.path held.csv --environment.name game.py:Game")
    assert rows_of(task.train) == [0, 1, 3]


def test_a_stored_run_keeps_its_rows_and_its_digest_until_a_row_changes(load, tmp_path):
    rows = [{"prompt": "a", "answer": n, "split": "test" if n < 9 else "train"} for n in range(3000)]
    write("p.jsonl", rows)
    write_json(tmp_path / "out/sampler.json", {})
    flags = "--data.path p.jsonl --data.split train --eval.path p.jsonl --eval.split test"
    task = load(flags)
    assert (len(task.train[0]), len(task.held_out[0]), task.sets_in_training) == (3000, 9, [""])
    assert task.digests()["data_digest"] == migrate.old_digest(task.train[0].dataset)
    write_json(tmp_path / "out/sampler.json", {"old_digests": migrate.digests_to_store(task.train + task.held_out)})
    assert load(flags).digests() == task.digests()
    rows[1000]["answer"] = "corrected"  # a row that the old digest skipped
    write("p.jsonl", rows)
    assert load(flags).digests()["data_digest"] != task.digests()["data_digest"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "b"}, 'nothing usable in "answer", which the reward math_match needs'),
        ({"prompt": "b", "answer": "N/A"}, "nothing usable"),
        ({"prompt": "b", "answer": ["1", "2"]}, "neither text nor a number"),
    ],
)
def test_a_row_that_only_the_length_would_score_is_refused(load, row, cause):
    write("p.jsonl", [{"prompt": "a", "answer": ["$2$"]}, row])
    for flags in ("--data.path p.jsonl", "--eval.path p.jsonl"):
        with pytest.raises(UserError, match=f"p.jsonl has bad prompts.*row 2 .*{cause}"):
            load(flags, "--rewards", '[{"name": "math_match"}, {"name": "length"}]')


def test_a_source_without_the_column_needs_a_reward_of_its_own_or_to_say_so(load, tmp_path):
    write("other.jsonl", [{"prompt": "b", "solution": "b"}])
    mix = [{"name": "a", "path": "prompts.jsonl"}, {"name": "b", "path": "other.jsonl"}]
    flags = ["--data.path=", *GRADED, "--data.mix", json.dumps(mix)]
    with pytest.raises(UserError, match=r"other\.jsonl has bad prompts: 1 unanswered"):
        load("", *flags)
    assert len(load("", *flags, "--data.mix.1.allow_unanswered=true").train) == 2
    (tmp_path / "own.py").write_text("def own(completions, solution):\n    return solution")
    assert len(load("", *flags, "--rewards.1.name", "own.py:own").train) == 2


@pytest.mark.parametrize(
    "flag", ["infer.group_size", "infer.prompts_per_step", "infer.max_new_tokens", "infer.batch_size"]
)
def test_a_size_that_cannot_work_is_refused_with_the_settings(flag):
    with pytest.raises(UserError, match=f"{flag}"):
        load_config([f"--{flag}", "100000000"])

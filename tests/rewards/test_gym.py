"""reasoning-gym as a source of rows and as a reward, with the real library."""

import json
import re

import pytest

from flatgrpo import rewards
from flatgrpo.config import Source
from flatgrpo.errors import UserError
from flatgrpo.rewards import gym, reasoning_gym

import sourcing
import tiny

SUMS = dict(min_terms=2, max_terms=2, min_digits=1, max_digits=1)  # 200 questions


@pytest.fixture(scope="module", autouse=True)
def no_worker_is_left():
    yield
    gym.pool.close()


def load(task, section="data", split="", **kwargs):
    return list(sourcing.rows(Source(path=f"reasoning-gym:{task}", split=split, kwargs=kwargs), section))


def marks(row, *completions, **options):
    return reasoning_gym(list(completions), [row["reasoning_gym"]] * len(completions), **options)


def test_a_small_task_has_no_question_twice_or_in_both_splits_under_any_seed(capsys):
    train, test = load("chain_sum", size=300, **SUMS), load("chain_sum", "eval", size=300, seed=1, **SUMS)
    questions = [row["prompt"] for row in train + test]
    assert len(set(questions)) == len(questions) == 200 and 20 < len(test) < 60
    assert f"gave only {len(test)} different test problems, of 300 wanted" in capsys.readouterr().out
    assert [row["prompt"] for row in load("chain_sum", split="test", size=5, seed=1, **SUMS)] == questions[
        -len(test) :
    ][:5]
    for row in train + test:  # some are from the second block
        left, right = re.search(r"(\d) ([+-] \d)", row["prompt"]).groups()
        assert marks(row, str(int(left) + int(right.replace(" ", ""))), "99") == [1, 0]


def test_a_task_that_makes_its_problems_in_advance_still_fills_its_size():
    assert len(load("gsm_symbolic", "eval", size=250)) == 250


def test_rows_follow_neither_the_hash_seed_nor_what_was_made_before(monkeypatch):
    tasks = ["ransom_note", "isomorphic_strings", "list_functions"]
    first = [load(task, size=20) for task in tasks]
    gym.pool.close()
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    assert all(marks(row, row["answer"]) == [1] for rows in first for row in reversed(rows))
    assert [load(task, size=20) for task in tasks] == first


def test_the_answer_is_the_last_tag_or_what_follows_the_reasoning():
    row = load("needle_haystack", size=1)[0]
    name = row["answer"]
    right = [f" {name}.\n", f"<answer>x</answer> <answer> {name} </answer> y", f"x</think>{name}", f"{name}</answer>"]
    wrong = ["", f"<answer>{name}</answer><answer>x</answer>", f"<think><answer>{name}</answer>", f"{name} or x"]
    chat = [{"role": "assistant", "content": name}, {"role": "tool", "content": "x"}]
    assert marks(row, *right, chat, *wrong) == [1] * 5 + [0] * 4
    assert reasoning_gym([name, name], [None, row["reasoning_gym"]]) == [None, 1]
    assert reasoning_gym([name]) == [None]


def test_partial_credit_is_an_option_and_an_answer_keeps_its_own_full_stop():
    row = next(row for row in load("chain_sum", size=9, **SUMS) if len(row["answer"]) == 1)
    assert marks(row, f"is {row['answer']}") + marks(row, f"is {row['answer']}", partial=True) == [0, 1 / 4]
    row = next(row for row in load("sentence_reordering", size=9) if row["answer"].endswith("."))
    assert marks(row, row["answer"]) == [1]


def test_a_problem_that_comes_out_differently_is_not_scored():
    problem = json.loads(load("chain_sum", size=1)[0]["reasoning_gym"])
    with pytest.raises(UserError, match="came out differently"):
        marks({"reasoning_gym": json.dumps(problem | {"index": problem["index"] + 1})}, "1")


@pytest.mark.parametrize("task", ["string_insertion", "n_queens", "polynomial_multiplication"])
def test_a_scorer_that_would_run_the_answer_is_refused_and_does_not_run_it(task, tmp_path):
    sources = [Source(path="reasoning-gym:chain_sum"), Source(path=f"reasoning-gym:{task}")]
    with pytest.raises(UserError, match=f'{task}: Its scorer would run .* "exact_match"'):
        gym.check_sources(sources)
    with pytest.raises(UserError, match="would run"):
        marks(load(task, size=1)[0], f"open('{tmp_path}/ran', 'w')")
    assert not (tmp_path / "ran").exists()


def test_countdown_evaluates_only_plain_arithmetic(tmp_path):
    row = load("countdown", size=1)[0]
    others = [f"open('{tmp_path}/ran', 'w')", "2**3", "2* *3"]  # its scorer gives at least 0.01 to all that it sees
    assert marks(row, row["answer"], "1 + 1", *others, partial=True) == [1, 0.05, 0, 0, 0]
    assert not (tmp_path / "ran").exists()


def test_a_scorer_that_accepts_anything_is_refused():
    with pytest.raises(UserError, match="full marks to any text"):
        marks(load("game_of_life_halting", size=1)[0], "True")


def test_an_answer_that_takes_for_ever_scores_0_and_the_next_is_scored(capsys):
    row = load("coin_flip", size=1)[0]
    assert marks(row, "1e999999999", row["answer"]) == [0, 1]
    assert "ran out of time" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("task", "kwargs", "message"),
    [
        ("chainsum", {}, "The nearest: chain_sum"),
        ("chain_sum", {"terms": 2}, 'no setting "terms".* min_terms'),
        ("chain_sum", {"min_terms": 9}, "max_terms must be >= min_terms"),
        ("chain_sum", {"allow_negation": "false"}, "must be of type bool"),
        ("chain_sum", {"size": 0}, "above 0"),
        ("chain_sum", {"split": "dev"}, "Its splits: train, test"),
        ("composite", {}, "data.mix"),
    ],
)
def test_a_wrong_task_or_setting_is_named(task, kwargs, message):
    with pytest.raises(UserError, match=message):
        load(task, **kwargs)


def test_a_function_takes_kwargs_and_a_file_does_not(tmp_path):
    (tmp_path / "make.py").write_text("def rows(count):\n    return [{'prompt': 'a'}] * count\n")
    (tmp_path / "p.jsonl").write_text('{"prompt": "a"}')
    assert len(sourcing.rows(Source(path=f"{tmp_path}/make.py:rows", kwargs={"count": 3}), "data")) == 3
    with pytest.raises(UserError, match=r"rows\(count\) cannot be called"):
        sourcing.rows(Source(path=f"{tmp_path}/make.py:rows", kwargs={"size": 3}), "data")
    with pytest.raises(UserError, match="takes no kwargs"):
        sourcing.rows(Source(path=f"{tmp_path}/p.jsonl", kwargs={"size": 3}), "data")


def test_a_run_needs_no_python(model_folder, tmp_path):
    source = ["--data.path=reasoning-gym:chain_sum", "--data.kwargs.size=8", "--steps=1"]
    tiny.run(tiny.write_config(tmp_path, model_folder()), *source, '--rewards=[{"name": "reasoning_gym"}]')
    assert tiny.read_metrics(tmp_path / "out")[0]["reward"] == 0  # six random tokens


def test_puzzle24_takes_only_the_questions_numbers():
    rows = gym.rows("reasoning-gym:puzzle24", {"size": 5}, "train")
    problems = [row["reasoning_gym"] for row in rows]
    assert rewards.reasoning_gym([row["answer"] for row in rows], problems) == [1] * 5
    assert rewards.reasoning_gym(["1*1*4*6"] * 5, problems) == [0] * 5

"""One figure measures the task: in the terminal, for best/, and on the card."""

import json

import pytest

from flatgrpo.errors import UserError
from flatgrpo.runs import evaluation

import chatty
import tiny

FUNCTIONS = """
def tidy(completions):
    return [1] * len(completions)

def correct(completions, answer):
    return [0] * len(completions)

def rank(completions, group_ids):
    assert len(completions) == 4 and len(set(group_ids)) == 1
    counts = [text.count("a") for text in completions]
    return [sum(other <= count for other in counts) / len(counts) for count in counts]

def full_marks_when_greedy(completions, trainer_state):
    is_eval = trainer_state.global_step == trainer_state.max_steps
    return [1 if is_eval else 0.5] * len(completions)

class Game:
    def reset(self):
        return None
    def get_reward(self):
        return 0.5
"""


@pytest.fixture
def flags(model_folder, tmp_path):
    config = tiny.write_config(tmp_path, model_folder())
    with (tmp_path / "rewards.py").open("a") as file:
        file.write(FUNCTIONS)
    (tmp_path / "held.jsonl").write_text('{"prompt": "so", "answer": "a"}\n{"prompt": "oh", "answer": "b"}')

    def make(rewards, *more):
        tables = [{"name": name} if isinstance(name, str) else name for name in rewards]
        words = [config, "--eval.path", tmp_path / "held.jsonl", "--rewards", json.dumps(tables), *more]
        return [str(word).replace("@", f"{tmp_path}/rewards.py:") for word in words]

    return make


@pytest.mark.parametrize(
    ("rewards", "more", "headline", "accuracy_of"),
    [
        (["@tidy", "exact_match"], [], "accuracy", "reward_exact_match"),
        (["regex_format", "@count_a"], [], "reward_count_a", "reward_count_a"),
        (["@tidy"], ["--environment.name", "@Game"], "reward_Game", "reward_Game"),
        ([{"name": "exact_match", "weight": 0}, "@count_a"], [], "reward", "reward_count_a"),
        ([{"name": "@rank", "per_group": True}, "@count_a"], [], "reward", "reward_count_a"),
        (["@tidy", "@correct"], [], "reward", "reward_correct"),
    ],
)
def test_the_headline_follows_from_the_settings(flags, rewards, more, headline, accuracy_of):
    assert chatty.load_task(*flags(rewards, *more)).headline() == (headline, accuracy_of)


@pytest.mark.parametrize(
    ("rewards", "more", "message"),
    [
        (
            [{"name": "@rank", "per_group": True}, {"name": "@tidy", "weight": 0}, "regex_format"],
            [],
            r"Add an \[\[eval\.rewards",
        ),
        ([{"name": "@count_a", "weight": 0}], ["--eval.keep_best"], "weight is not 0"),
        (["@count_a"], ["--eval.rewards", '[{"name": "@rank", "per_group": true}]'], "Remove per_group"),
    ],
)
def test_an_evaluation_that_could_measure_nothing_is_refused(flags, rewards, more, message):
    with pytest.raises(UserError, match=message):
        chatty.load_task(*flags(rewards, *more))


def test_a_ranking_judge_trains_and_evaluation_has_its_own_reward(flags, tmp_path):
    own = json.dumps([{"name": "regex_format", "kwargs": {"pattern": ".*"}}, {"name": "@count_a"}])
    more = ["--eval.rewards", own, "--eval.keep_best", "--eval.every", 4, "--steps", 8, "--infer.max_staleness", 0]
    printed = tiny.run(
        *flags([{"name": "@rank", "per_group": True}], *more, "--eval.samples=8", "--eval.temperature=1")
    ).stdout
    out = tmp_path / "out"
    evals = [json.loads(path.read_text()) for path in sorted(out.glob("evals/*"))]
    top = max(evals, key=lambda result: result["reward_count_a"])
    assert evaluation.headline(evals) == "reward_count_a" and "reward_rank" not in top and top["step"]
    assert json.loads((out / "best/best.json").read_text())["step"] == top["step"]
    assert f"held-out after {top['step']} steps: reward_count_a {top['reward_count_a']:.3f}" in printed
    assert "accuracy" not in printed and "headline figure is `reward_count_a`" in (out / "best/README.md").read_text()


def test_a_reward_that_is_graded_in_training_has_no_accuracy_and_other_held_out_rows_are_noticed(flags, tmp_path):
    words, out = flags(["@full_marks_when_greedy"]), tmp_path / "out"
    tiny.run(*words, "--steps", 1)
    result = json.loads((out / "evals/step_000001.json").read_text())
    assert (result["accuracy"], result["reward"]) == (None, 1)

    (tmp_path / "held.jsonl").write_text('{"prompt": "new", "answer": "a"}')
    assert "the held-out rows have changed" in tiny.run(*words, "--steps", 2).stdout
    card = (out / "final/README.md").read_text()
    assert "| `reward` |  | 1.000" in card and "between its results: `the held-out rows`" in card

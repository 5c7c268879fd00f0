import math

import pytest

import rewards
from config import RewardConfig
from rewards import Reward
from utils import UserError


def score(*functions, count=3):
    loaded = [Reward(f"f{index}", function, index + 1, {}) for index, function in enumerate(functions)]
    return rewards.score(loaded, {"completions": ["text"] * count, "completion_ids": [[1]] * count})


def test_exact_match_takes_text_and_messages():
    completions = [" 007\n", "7", [{"role": "assistant", "content": "4"}], ""]
    assert rewards.exact_match(completions=completions, answer=["007", "007", 4, ""]) == [1, 0, 1, None]
    assert rewards.exact_match(["18", "18.0", "2.5", "nan"], [18.0, 18.0, 2.5, math.nan]) == [1, 1, 1, None]


@pytest.mark.parametrize(
    ("completion", "answer", "lenient", "strict"),
    [
        (r"so \boxed{0.5}", "1/2", 1, 1),
        (r"\boxed{\frac{1}{2}} of 3", "0.5", 1, 1),
        ("3 + 4 is 7\n#### 1,000", "9 - 2 = 7\n#### 1000", 1, 1),
        ("#### $18.", "18", 1, 1),
        ("#### Step 1\nThe answer is 18.", "18", 1, 0),
        ("She has 72 clips.", "#### 72", 1, 0),
        (r"\boxed{3} or \boxed{4}", "4", 1, 0),
        (r"\boxed{4}", "-4", 0, 0),
        (r"\boxed{2^{-61}}", "2^{-60}", 0, 0),
        (r"\boxed{0.0000001}", "0", 0, 0),
        (r"\boxed{0.0005}", "1/2000", 1, 1),
        (r"\boxed{25\%}", "25", 1, 1),
        (r"\boxed{\infty}", r"\infty", 1, 1),
        (r"\boxed{1 + x}", "x + 1", 1, 1),
        ("#### 72 clips.", "72", 1, 1),
        (r"\boxed{18 eggs}", "18", 1, 1),
        ("#### 1. Find the cost\nThe answer is 18", "18", 1, 0),
        ("#### 1. Cost\n\\boxed{18}\n#### ✅ Done", "18", 1, 1),
        (r"\boxed{0.00001}", 0.00001, 1, 1),
        (r"\boxed{listen}", "silent", 0, 0),
        (r"\boxed{\text{Yes}}", "yes", 1, 1),
        (r"\boxed{nan}", math.nan, None, None),
        (r"\boxed{N/A}", "N/A", None, None),
        ("", "4", 0, 0),
        (r"\boxed{}", "", None, None),
        (r"\boxed{4}", None, None, None),
    ],
)
def test_math_match(completion, answer, lenient, strict):
    assert rewards.math_match(completions=[completion], answer=[answer]) == [lenient]
    assert rewards.math_match(completions=[completion], answer=[answer], strict=True) == [strict]


def test_a_tower_of_powers_scores_zero_and_the_next_answer_still_counts():
    assert rewards.math_match(completions=[r"\boxed{9^{9^{9^{9}}}}", r"\boxed{4}"], answer=["4", "4"]) == [0, 1]


def test_rewards_add_by_weight_and_none_is_not_zero():
    scores = score(lambda completions: [1, None, None], lambda **_: [0.5, True, math.nan])
    assert [s["reward"] for s in scores] == [2, 2, None] and [s["reward_f0"] for s in scores] == [1, None, None]


def test_a_function_cannot_edit_the_messages_that_the_next_one_sees():
    edit = Reward("edit", lambda completions: [len(completions[0][0].pop("content"))], 0, {})
    arguments = {"completions": [[{"role": "assistant", "content": "a"}]], "answer": ["a"]}
    assert rewards.score([edit, Reward("match", rewards.exact_match, 1, {})], arguments)[0]["reward"] == 1


def test_a_function_cannot_edit_the_sampled_ids():
    (scores,) = score(
        lambda completion_ids: [completion_ids[0].pop()], lambda completion_ids: completion_ids[0], count=1
    )
    assert scores["reward_f1"] == 1


@pytest.mark.parametrize(
    ("returned", "cause"),
    [([1], "1 values for 3"), (1.0, "a list of floats"), ([1, 1, math.inf], "gave inf to 'text'")],
)
def test_a_bad_result_is_reported_with_the_functions_name(returned, cause):
    with pytest.raises(UserError, match=f"f0 .*{cause}"):
        score(lambda **_: returned)


def test_a_users_file_may_be_called_rewards_and_its_columns_are_checked(tmp_path):
    (tmp_path / "rewards.py").write_text("import rewards\ndef mine(completions, level, k):\n    return [k]")
    loaded = rewards.load([RewardConfig(name=f"{tmp_path}/rewards.py:mine", kwargs={"k": k}) for k in (2, 3)])
    assert rewards.score(loaded, {"completions": [""], "level": [0]}) == [
        {"reward": 5, "reward_mine": 2, "reward_mine_2": 3}
    ]
    with pytest.raises(UserError, match=r'p\.csv has no column "level".*: answer'):
        rewards.check_columns(loaded, ["answer"], "p.csv")
    with pytest.raises(UserError, match="It defines: mine"):
        rewards.load([RewardConfig(name=f"{tmp_path}/rewards.py:nime")])

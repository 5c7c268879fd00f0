import asyncio
import math
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from scored import from_file, score
from transformers import AutoConfig, AutoModelForSequenceClassification

from flatgrpo import rewards
from flatgrpo.config import RewardConfig
from flatgrpo.errors import UserError
from flatgrpo.rewards.reward import Reward, load_rewards

import tiny


def score_texts(*functions, count=3):
    loaded = [Reward(f"f{index}", function, index + 1) for index, function in enumerate(functions)]
    return score(loaded, {"completions": ["text"] * count})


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
        (r"\boxed{3} or \boxed{4}", "4", 0, 0),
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


def test_math_match_is_right_off_the_main_thread():
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(rewards.math_match, [[r"\boxed{0.5}"], [r"\boxed{0.6}"]], [["1/2"]] * 2)) == [[1], [0]]


def test_the_built_ins_import_lightly_and_work_in_a_script_with_no_install_and_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        f"import sys; sys.path.insert(0, {str(tiny.ROOT)!r})\n"
        "from flatgrpo.rewards import math_match\n"
        "sys.path.pop(0)\n"
        "print(math_match(['So it is 0.5.'], ['1/2']), {'torch', 'sympy', 'numpy', 'pydantic'} & set(sys.modules))"
    )
    assert tiny.python(tmp_path / "script.py", cwd=tmp_path).stdout == "[1.0] set()\n"


def test_a_users_async_reward_can_call_a_built_in_and_use_signals():
    async def mine(completions):
        signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))
        return rewards.math_match(completions, ["1/2"])

    assert score([Reward("mine", mine)], {"completions": ["0.5"]})[0]["reward"] == 1


def built_in(name, arguments, **kwargs):
    return [s["reward"] for s in score(load_rewards([RewardConfig(name=name, kwargs=kwargs)]), arguments)]


def test_built_ins_judge_the_assistants_last_message():
    turns = [{"role": role, "content": text} for role, text in (("assistant", "1"), ("assistant", "2"), ("tool", "3"))]
    for name in ("exact_match", "math_match"):
        assert built_in(name, {"completions": [turns] * 3, "answer": ["1", "2", "3"]}) == [0, 1, 0]


def test_the_format_reward_counts_a_tag_that_the_prompt_opened():
    texts = ["work</think>4", "<think>work</think>4", "work", "work</think>", "a</think>b</think>4"]
    assert rewards.regex_format(texts, ["q"] * 5) == [0, 1, 0, 0, 0]
    assert rewards.regex_format(texts, ["q <think>"] * 5) == [1, 1, 0, 0, 0]
    chat = {"prompts": [[{"role": "user", "content": "q"}]], "rendered_prompt": ["user: q\nassistant: <think>\n"]}
    assert built_in("regex_format", chat | {"completions": [[{"role": "assistant", "content": texts[0]}]]}) == [1]
    assert rewards.regex_format([[{"role": "assistant", "reasoning_content": "work", "content": "4"}]]) == [1]
    assert built_in("regex_format", {"completions": [" 12\n", "12 or 13"]}, pattern=r"\d+") == [1, 0]


def test_length_counts_tokens_and_a_column_is_not_taken_for_an_option():
    arguments = {"completions": ["", ""], "completion_ids": [[1], [1] * 5], "target": [9, 9]}
    assert built_in("length", arguments) == [-1, -5] and built_in("length", arguments, target=4) == [-3, -1]


@pytest.mark.parametrize(
    ("name", "kwargs", "cause"),
    [
        ("reward_model", {}, "needs model"),
        ("math_match", {"strict": "false"}, "as bool"),
        ("length", {"goal": 1}, 'no option "goal"'),
        ("regex_format", {"pattern": "("}, "no regular expression"),
    ],
)
def test_a_built_ins_options_are_checked_at_the_start(name, kwargs, cause):
    with pytest.raises(UserError, match=cause):
        load_rewards([RewardConfig(name=name, kwargs=kwargs)])


@pytest.mark.parametrize(("labels", "pad"), [(1, None), (1, 0), (2, tiny.EOS)])
def test_a_reward_model_scores_a_batch_as_it_scores_each_sample_alone(tmp_path, labels, pad):
    settings = tiny.COMMON | tiny.SHAPE | dict(num_labels=labels, pad_token_id=pad)
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model("llama", **settings)).eval()
    model.save_pretrained(tmp_path)
    (tokenizer := tiny.make_tokenizer()).save_pretrained(tmp_path)
    arguments = {
        "prompts": ["a cat", [{"role": "user", "content": "why"}]],
        "completions": [" sat", [{"role": "assistant", "content": "so"}]],
    }
    texts = ["<s>a cat sat", "<s>user: why\nassistant: so\n"]
    logits = torch.cat([model(**tokenizer(t, add_special_tokens=False, return_tensors="pt")).logits for t in texts])
    expected = logits[:, 0] if labels == 1 else logits.softmax(1)[:, 1]
    options = dict(model=str(tmp_path), label="LABEL_1")
    assert built_in("reward_model", arguments, **options) == pytest.approx(expected.tolist(), abs=1e-5)
    parts = [{"type": "text", "text": "w"}, {"type": "image"}, {"type": "text", "text": "hy"}]
    pictured = {"prompts": [[{"role": "user", "content": parts}]], "completions": arguments["completions"][1:]}
    assert built_in("reward_model", pictured, **options) == pytest.approx(expected[1:].tolist(), abs=1e-5)
    long = {"prompts": ["c" * 600, "d" * 600], "completions": ["e" * 511] * 2}
    with pytest.raises(UserError, match="reads 512"):
        built_in("reward_model", long, **options)
    first, second = built_in("reward_model", long, truncate=True, **options)
    assert first == pytest.approx(second)


def test_a_language_model_is_refused_as_a_reward_model(model_folder):
    with pytest.raises(UserError, match="lacks weights"):
        built_in("reward_model", {"prompts": ["a"], "completions": ["b"]}, model=model_folder())


def test_a_function_gets_what_trl_passes():
    def mine(completions, trainer_state, log_extra, log_metric, **kwargs):
        log_extra("seen", completions)
        log_metric("count", 1)
        return [asyncio.run(asyncio.sleep(0, trainer_state.global_step / trainer_state.max_steps))]

    loaded = [Reward("mine", mine)]
    loaded[0].check_columns([], "p.csv", has_environment=False)
    assert score(loaded, {"completions": ["a"]})[0]["reward"] == 0.25


def test_async_functions_run_together_and_on_one_loop_from_call_to_call():
    meeting = asyncio.Barrier(2)

    async def meet(completions):
        await meeting.wait()
        return [1]

    loaded = [Reward("a", meet), Reward("b", meet, 2)]
    assert [score(loaded, {"completions": ["a"]}, timeout=10)[0]["reward"] for _ in range(2)] == [3, 3]


def test_a_slow_plain_function_does_not_use_up_the_time_of_an_async_one():
    async def quick(completions):
        return await asyncio.sleep(0.01, [1])

    slow = [Reward(name, lambda completions: time.sleep(0.3) or [1]) for name in "ab"]
    assert score([Reward("quick", quick), *slow], {"completions": ["a"]}, timeout=0.55)[0]["reward"] == 3


VERL = """
import asyncio
from math_verify import parse, verify

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    try:
        right = verify(parse(ground_truth), parse(solution_str))
    except Exception:
        right = False
    return {"score": right * extra_info["worth"], "pred": "x"} if data_source == "sums" else -1

async def later(solution_str, ground_truth, **kwargs):
    return await asyncio.sleep(0, len(solution_str))
"""


@pytest.mark.parametrize("concurrency", [1, 4])
def test_verls_compute_score_runs_unchanged_with_math_verifys_alarm(tmp_path, concurrency):
    loaded = from_file(tmp_path, VERL, "compute_score", "later")
    arguments = {
        "completions": ["0.5", [{"role": "assistant", "content": "0.66"}], ""],
        "data_source": ["sums", "sums", "other"],
        "answer": ["1/2"] * 3,
        "extra_info": [{"worth": 2}] * 3,
    }
    for reward in loaded:
        reward.check_columns(["answer"], "p.parquet", has_environment=False)
    scores = score(loaded, arguments, concurrency=concurrency)
    assert [(s["reward_compute_score"], s["reward_later"]) for s in scores] == [(2, 3), (0, 4), (-1, 0)]


IN_WORKERS = """
import os, pathlib, subprocess, time
here = pathlib.Path(__file__).parent

def meet(solution_str):
    (here / f"pid-{os.getpid()}").touch()
    while len(list(here.glob("pid-*"))) < 3:
        time.sleep(0.01)
    return time.sleep(0.1) or int(solution_str)

def slow(solution_str):
    return time.sleep(0.05) or 1

def quits(solution_str):
    os._exit(3)

def stuck(solution_str):
    subprocess.Popen(["sleep", "60"])
    print(flush=True)
    return 9 ** 9 ** int(solution_str)
"""


def test_slow_samples_are_scored_at_once_up_to_the_limit(tmp_path):
    scores = score(from_file(tmp_path, IN_WORKERS, "meet"), {"completions": list("123456")}, timeout=20, concurrency=3)
    assert [s["reward"] for s in scores] == [1, 2, 3, 4, 5, 6] and len(list(tmp_path.glob("pid-*"))) == 3


def test_neither_the_import_nor_the_wait_in_the_queue_counts_against_a_sample(tmp_path):
    slow = from_file(tmp_path, f"{IN_WORKERS}\ntime.sleep(0.7 * (os.getpid() != {os.getpid()}))", "slow")
    assert [s["reward"] for s in score(slow, {"completions": [""] * 30}, timeout=0.6, concurrency=2)] == [1] * 30


def test_workers_that_start_later_do_not_see_an_edit_of_the_file(tmp_path):
    loaded = from_file(tmp_path, "import os\ndef f(solution_str): return len(solution_str) or os._exit(0)", "f")
    assert score(loaded, {"completions": [""]}, concurrency=2, invalid=True)[0]["reward"] is None
    (tmp_path / "functions.py").write_text("edited for the next experiment")
    assert score(loaded, {"completions": ["ab"]}, concurrency=2)[0]["reward"] == 2


def test_a_file_that_cannot_be_imported_twice_is_told_how_to_stay_in_the_sampler(tmp_path):
    loaded = from_file(tmp_path, f"{IN_WORKERS}\n(here / 'only-once').mkdir()", "slow")
    with pytest.raises(UserError, match=r"infer\.reward_concurrency = 1"):
        score(loaded, concurrency=2)


FAULTY = """
import time

def judge(text, fault):
    if text == "second" and fault == "hang":
        time.sleep(100)
    return 1 / (text != "second")

def batch(completions, fault):
    return [judge(text, fault) for text in completions]

async def async_batch(completions, fault):
    return batch(completions, fault)

def single(solution_str, fault):
    return judge(solution_str, fault)
"""


@pytest.mark.parametrize(("fault", "cause"), [("raise", "raised ZeroDivisionError"), ("hang", "did not return in 0.5")])
@pytest.mark.parametrize(("name", "concurrency"), [("batch", 2), ("async_batch", 2), ("single", 2), ("single", 1)])
def test_a_function_that_raises_or_hangs_is_named_with_the_sample(tmp_path, name, concurrency, fault, cause):
    innocent = Reward("innocent", lambda completions: asyncio.sleep(0.01, [0, 0, 0]))
    loaded = [innocent, *from_file(tmp_path, FAULTY, name, fault=fault)]
    arguments = {"prompts": ["p", "q", "r"], "completions": ["first", "second", "third"]}
    with pytest.raises((UserError, RuntimeError), match=f"'second' of the prompt 'q', the reward {name} {cause}"):
        score(loaded, arguments, timeout=0.5 if fault == "hang" else 60, concurrency=concurrency)


def test_a_function_that_swallows_the_interruption_does_not_get_to_score():
    def stubborn(completions):
        try:
            time.sleep(100)
        except BaseException:
            return [0]

    with pytest.raises(UserError, match=r"stubborn did not return.*infer\.reward_timeout"):
        score([Reward("stubborn", stubborn)], {"completions": ["a"]}, timeout=0.1)


def test_a_function_that_ends_its_process_is_named(tmp_path):
    with pytest.raises(UserError, match="'a' of the prompt '', the reward quits ended its process with status 3"):
        score(from_file(tmp_path, IN_WORKERS, "quits"), {"completions": ["a"]}, concurrency=2)


def test_a_worker_stuck_in_arithmetic_dies_with_its_parent_and_so_does_what_it_started(tmp_path):
    code = (
        "import pathlib; from scored import from_file, score\n"
        f"loaded = from_file(pathlib.Path({str(tmp_path)!r}), {IN_WORKERS!r}, 'stuck')\n"
        "score(loaded, {'completions': ['9']}, concurrency=2)"
    )
    environment = os.environ | {"PYTHONPATH": os.path.dirname(__file__)}
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=tiny.ROOT, env=environment, stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        assert len(psutil.Process(parent.pid).children(recursive=True)) == 3  # the fork server too
        parent.kill()
        assert parent.communicate(timeout=20)[0] == b""  # the pipe stays open while any of them lives


def test_rewards_add_by_weight_and_none_is_not_zero():
    scores = score_texts(lambda completions: [1, None, None], lambda **_: [0.5, True, math.nan])
    assert [s["reward"] for s in scores] == [2, 2, None] and [s["reward_f0"] for s in scores] == [1, None, None]


def test_a_function_cannot_edit_the_messages_that_the_next_one_sees():
    edit = Reward("edit", lambda completions: [len(completions[0][0].pop("content"))], 0)
    arguments = {"completions": [[{"role": "assistant", "content": "a"}]], "answer": ["a"]}
    assert score([edit, Reward("match", rewards.exact_match)], arguments)[0]["reward"] == 1


def test_a_function_cannot_edit_the_sampled_ids():
    (scores,) = score_texts(
        lambda completion_ids: [completion_ids[0].pop()], lambda completion_ids: completion_ids[0], count=1
    )
    assert scores["reward_f1"] == 1


@pytest.mark.parametrize(
    ("returned", "cause"),
    [([1], "1 values for 3"), (1.0, "a list of floats"), ("111", "a list of floats"), ([1, 1, math.inf], "gave inf")],
)
def test_a_bad_result_is_reported_with_the_functions_name(returned, cause):
    with pytest.raises(UserError, match=f"'text' of the prompt '', the reward f0 .*{cause}"):
        score_texts(lambda **_: returned)


def test_a_users_file_may_be_called_rewards_and_its_columns_are_checked(tmp_path):
    (tmp_path / "rewards.py").write_text("import rewards\ndef mine(completions, level, k):\n    return [k]")
    loaded = load_rewards([RewardConfig(name=f"{tmp_path}/rewards.py:mine", kwargs={"k": k}) for k in (2, 3)])
    assert score(loaded, {"completions": [""], "level": [0]}) == [{"reward": 5, "reward_mine": 2, "reward_mine_2": 3}]
    with pytest.raises(UserError, match=r'p\.csv has no column "level".*: answer'):
        loaded[0].check_columns(["answer"], "p.csv", has_environment=False)
    with pytest.raises(UserError, match="It defines: mine"):
        load_rewards([RewardConfig(name=f"{tmp_path}/rewards.py:nime")])


def test_a_worker_that_has_died_idle_is_replaced_and_an_alarm_does_not_outlive_its_grader(tmp_path):
    source = "import os, signal\ndef f(solution_str):\n    signal.setitimer(0, 0.2)\n    return os.getpid()"
    loaded, batch = from_file(tmp_path, source, "f"), {"completions": [""]}
    first = score(loaded, batch, concurrency=2)[0]["reward"]
    score(loaded, batch, concurrency=1)
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
    os.kill(int(first), signal.SIGKILL)
    tiny.until(lambda: psutil.Process(int(first)).status() == psutil.STATUS_ZOMBIE)
    assert score(loaded, batch, concurrency=2)[0]["reward"] not in (first, None)


def test_a_file_that_is_loaded_may_move(tmp_path):
    (loaded,) = from_file(tmp_path, "def f(completions):\n    return [1]", "f")
    (tmp_path / "functions.py").unlink()
    assert load_rewards([RewardConfig(name=loaded.spec)])[0].function is loaded.function

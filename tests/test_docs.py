"""Every example in the README and the docs runs."""

import json
import re
import shlex
import tomllib
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx

from flatgrpo import workers
from flatgrpo.config import check_training, load_config
from flatgrpo.rewards.reward import Reward
from flatgrpo.rewards.scoring import Scorer

import chatty
import dialects
import tiny

PAGES = [tiny.ROOT / "README.md", *sorted(tiny.ROOT.glob("docs/*.md"))]
NEEDS_TRL = "from trl.rewards"  # which the tests do not install


def blocks(language, page=None):
    texts = [path.read_text() for path in PAGES if page in (None, path.stem)]
    return [block for text in texts for block in re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)]


def example(start, **names):
    """The names that a Python example leaves behind."""
    (block,) = [block for block in blocks("python") if start in block]
    exec(block, names)
    return SimpleNamespace(**names)


def test_no_python_example_is_without_its_test():
    own = open(__file__).read()  # noqa: SIM115
    starts = [
        *re.findall(r'example\(\s*"(.*?)"', own),
        "def names_it(completions, answer, **_)",
        "class Counter",
        "def solve",
        "def duel",
        NEEDS_TRL,
    ]
    assert [block for block in blocks("python") if not any(start in block for start in starts)] == []


@pytest.mark.parametrize("block", blocks("toml"), ids=lambda block: block.partition("\n")[0][:30])
def test_settings_are_accepted(tmp_path, block):
    (tmp_path / "my.toml").write_text(block)
    model = [] if "name" in tomllib.loads(block).get("model", {}) else ["--model.name", "m"]
    check_training(load_config([str(tmp_path / "my.toml"), *model]))


def test_commands_name_files_and_flags_that_exist(tmp_path):
    (tmp_path / "my.toml").write_text('model.name = "m"\nrewards = [{ name = "length" }]')
    lines = [line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines()]
    commands = [re.match(r"(?:python|torchrun .*?) (\S+\.py)(.*)", line) for line in lines]
    for script, rest in (command.groups() for command in commands if command):
        source, words = (tiny.ROOT / script).read_text(), shlex.split(rest, comments=True)
        for flag in [word for word in words if word.startswith("--") and "." not in word]:
            assert f'"{flag}"' in source, (script, flag)
        settings = [word for pair in pairwise(words) if re.match(r"--\w+\.", pair[0]) for word in pair]
        if script in ("run.py", "train.py", "infer.py", "eval.py"):
            load_config([words[0] if words[0].startswith("configs/") else str(tmp_path / "my.toml"), *settings])
    assert sum(map(bool, commands)) > 25


def test_the_readmes_task_scores(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, language in {"questions.csv": "csv", "reward.py": "python", "my.toml": "toml"}.items():
        (tmp_path / name).write_text(blocks(language, "README")[0])
    dialects.load(tmp_path, chatty.TEMPLATE)  # for its model
    rows = chatty.play(chatty.load_task("my.toml", "--model.name", "model"), ["Rome"])
    assert {(row["answer"], row["reward"]) for row in rows} == {("Paris", 0), ("Rome", 1)}


def test_the_first_environment_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "counter.py").write_text(blocks("python", "environments")[0])
    (tmp_path / "counter.toml").write_text(blocks("toml", "environments")[0])
    (tmp_path / "targets.csv").write_text("prompt,target\nCount.,3\nCount.,4")
    dialects.load(tmp_path, chatty.TEMPLATE)
    call = json.dumps({"name": "add", "arguments": {"amount": 3}})
    task = chatty.load_task("counter.toml", "--model.name", "model", "--infer.group_size", 1)
    rows = chatty.play(task, [f"<tool_call>{call}</tool_call></s>", "done</s>"])
    assert {(row["prompt_id"], row["reward"]) for row in rows} == {(0, 1), (1, 0)}


def test_the_agents_train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.py").write_text("".join(blocks("python", "agents")))
    (tmp_path / "my.toml").write_text(blocks("toml", "agents")[0])
    (tmp_path / "questions.csv").write_text("question,answer\nWhich?,a")
    chatty.save_model(tmp_path / "model")
    flags = ["my.toml", "--model.name", "model", "--infer.prompts_per_step", 1, "--infer.group_size", 2]
    assert {row["reward"] for row in chatty.roll_out(*flags)} <= {0, 1}
    rows = chatty.roll_out(*flags, "--agent.name", "my.py:duel")
    assert sorted((row["role"], row["reward"]) for row in rows) == [("o", 1)] * 2 + [("x", -1)] * 2


def test_the_reward_functions_score():
    said = ["it is 4", "x" * 200]
    columns = {"prompts": ["q"] * 2, "answer": ["4"] * 2, "completion_answers": said, "group_ids": [0, 0]}
    columns |= {"completions": [[{"role": "assistant", "content": text}] for text in said], "completion_ids": [[1]] * 2}
    functions = [
        example("def short").short,
        example("def compute_score").compute_score,
        example("def brief_turns").brief_turns,
        example("def judged").judged,
    ]
    infer = load_config(["--infer.reward_concurrency", "1"]).infer
    scores = workers.run(Scorer([Reward(x.__name__, x) for x in functions], infer).score(columns, [[1]] * 2, None))
    assert [score["reward"] for score in scores] == [4, 0] and scores[0]["text/judged/guess"] == "4"


def test_the_users_turn_the_curriculum_and_the_repetition_check_work():
    next_question = example("def next_question").next_question
    assert [next_question([{}] * count, "more") for count in (2, 4)] == ["more", None]
    records = SimpleNamespace(column=lambda name: np.linspace(0, 1, 5))
    assert example("def easy_to_hard").easy_to_hard(records, step=3, max_steps=4).argmax() == 3
    assert example("from repetition import", text="again " * 999).has_repetition("again " * 999)


def test_the_loss_examples_give_the_policy_gradient():
    logprobs = torch.full((2, 1), -1.0, requires_grad=True)
    given = dict(rewards=[1.0, 0.0], group_ids=[0, 0], logprobs=logprobs, mask=torch.ones(2, 1, dtype=torch.bool))
    example(
        "from flatgrpo.loss", old_logprobs=logprobs.detach(), ref_logprobs=logprobs.detach(), **given
    ).loss.backward()
    assert logprobs.grad.flatten().tolist() == approx([-0.3535, 0.3535], abs=1e-3)
    assert example("def reinforce").reinforce(logprobs, 2)[0].tolist() == [[2], [2]]


def test_the_notebook_trains_and_peft_loads_its_adapters(model_folder, tmp_path, monkeypatch):
    import peft

    monkeypatch.chdir(tmp_path)
    settings = f'output_dir = "out"\nmodel = {{ name = "{model_folder()}", dtype = "float32" }}\n'
    settings += (
        "lora = { rank = 2, merge = false }\ninfer = { prompts_per_step = 1, group_size = 2, max_new_tokens = 2 }"
    )
    (tmp_path / "my.toml").write_text(settings)
    assert len(example("from flatgrpo.run import run").result.metrics) == 20
    assert example("peft.AutoPeftModelForCausalLM", peft=peft).model.peft_config["default"].r == 2

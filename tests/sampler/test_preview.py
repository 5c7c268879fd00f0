import re

import run
from config import load_config

import tiny


def run_check(tmp_path, capsys, model, *flags, **files):
    run.check_one_group(load_config([tiny.write_config(tmp_path, model, **files), *flags], ""))
    assert not (tmp_path / "out").exists()
    return capsys.readouterr().out


def test_it_shows_the_rendered_prompt_and_each_completion_with_its_reward(tmp_path, capsys, model_folder):
    flags = ["--data.prompt_template", "so {prompt}?", "--infer.group_size", "24", "--infer.workers", "2"]
    printed = run_check(tmp_path, capsys, model_folder(), *flags, prompts=["cd"])
    assert "\n<s>so cd?\n" in printed
    shown = re.findall(
        r"\nCompletion \d+: reward (\S+) \(count_a \1\)[^\n]*(.*?)(?=\nCompletion|\nWarn)", printed, re.S
    )
    assert len(shown) == 24 and all(round(float(reward) * 6) == text.count("a") for reward, text in shown)
    assert "rewards are equal" not in printed and "two BOS" not in printed


def test_it_warns_of_equal_rewards_cut_completions_and_a_doubled_start(tmp_path, capsys, model_folder):
    flags = ["--rewards", '[{"name": "length"}]', "--infer.max_new_tokens", "1"]
    printed = run_check(tmp_path, capsys, model_folder(), *flags, prompts=["<s><s>cd"])
    assert "all rewards are equal (-1)" in printed and "were cut off" in printed and "two BOS" in printed


def test_it_warns_of_a_reward_that_never_applies(tmp_path, capsys, model_folder):
    (tmp_path / "p.csv").write_text("prompt,answer\ncd,\n")
    flags = ["--rewards", '[{"name": "exact_match"}]', "--data.path", str(tmp_path / "p.csv")]
    assert "exact_match gave None to every completion" in run_check(tmp_path, capsys, model_folder(), *flags)


def test_it_shows_every_turn_of_an_episode(tmp_path, capsys, model_folder):
    (tmp_path / "env.py").write_text("def ask(messages):\n    return 'go on' if len(messages) == 2 else None")
    flags = ["--chat.environment", f"{tmp_path}/env.py:ask", "--infer.max_new_tokens", "100"]
    assert "\n[user] go on\n[assistant] " in run_check(tmp_path, capsys, model_folder(), *flags)


def test_it_shows_a_supervised_conversation(tmp_path, capsys, model_folder):
    messages = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "so"}]
    flags = ["--data.messages_column", "prompt", "--loss.primary.function", "sft"]
    printed = run_check(tmp_path, capsys, model_folder(), *flags, prompts=[messages])
    assert "<s>user: why\nassistant:" in printed and "[assistant] so\n\nNo warnings." in printed

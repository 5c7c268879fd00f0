import json
import re

import infer
from flatgrpo import preview, rollouts
from flatgrpo.config import load_config

import chatty
import tiny


def run_check(tmp_path, capsys, model, *flags, **files):
    preview.check(
        load_config([tiny.write_config(tmp_path, model, **files), *flags], ""), infer.run_episode, infer.sample_step
    )
    assert not (tmp_path / "out").exists()
    return capsys.readouterr().out


def test_it_shows_the_rendered_prompt_and_each_completion_with_its_reward(tmp_path, capsys, model_folder):
    flags = ["--data.prompt_template", "so {prompt}?", "--infer.group_size", "24", "--infer.workers", "2"]
    printed = run_check(tmp_path, capsys, model_folder(), *flags, prompts=["cd"])
    assert "\n<s>so cd?\n" in printed
    shown = re.findall(
        r"\nCompletion \d+: reward (\S+) \(count_a \1\)[^\n]*(.*?)(?=\nCompletion|\nMean reward)", printed, re.S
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
    flags += ["--data.allow_unanswered"]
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


def test_it_shows_metrics_and_scores_by_turn(tmp_path, capsys, model_folder):
    (tmp_path / "f.py").write_text("def f(solution_str):\n    return {'score': [2], 'acc': 0.5, 'pred': 'x'}")
    printed = run_check(tmp_path, capsys, model_folder(), "--rewards", f'[{{"name": "{tmp_path}/f.py:f"}}]')
    assert printed.count("\n  extra/f/acc: 0.5\n  text/f/pred: x\n  scores by turn: 2\n") == 4


def test_a_step_of_episodes_that_never_began_is_shown_and_trains_nothing(tmp_path, capsys, model_folder):
    path, out = tiny.write_config(tmp_path, model_folder()), tmp_path / "out"
    (tmp_path / "other.jsonl").write_text('{"prompt": "cd"}\n')
    mix = f'[{{"name": "a", "path": "{tmp_path}/prompts.jsonl"}}, {{"name": "b", "path": "{tmp_path}/other.jsonl"}}]'
    flags = [
        path,
        "--data.path=",
        "--data.mix",
        mix,
        "--steps=1",
        "--compaction.window_size=4",
        "--compaction.stride=2",
    ]
    (tmp_path / "env.py").write_text("class Broken:\n    def reset(self):\n        raise OSError('\\ud83d')")
    failing = [f"--environment.name={tmp_path}/env.py:Broken", "--infer.on_reward_error=invalid"]
    task = chatty.load_task(*flags, *failing, "--infer.prompts_per_step=1", "--infer.group_size=2")
    source, engine = task.train[1], chatty.ScriptedEngine(task.tokenizer, [])
    samples = chatty.sample_step(engine, task, [source])

    preview.show(samples, source, task, {})
    printed = capsys.readouterr().out
    assert "other.jsonl, row 1" in printed and re.search(r"not scored: Broken.reset .*: \\ud83d", printed)
    assert re.findall("Warning: (.*?) See", printed) == ["2 of 2 completions could not be scored."]
    assert printed.count("Warning") == 1

    rollouts.write(out / "rollouts/step_000000/part-000-of-001.parquet", samples)
    tiny.script("train.py", *flags)
    expected = {"invalid_frac": 1, "reward_error_frac": 1, "turns": 0, "reward/b": None, "share/b": 1, "grad_norm": 0}
    assert tiny.read_metrics(out)[0].items() >= expected.items()
    tiny.script("report.py", out)
    (group,) = json.loads(re.search('id="step-0">(.*?)</script>', (out / "report.html").read_text())[1])["groups"]
    (card,) = group["episodes"]
    assert (group["source"], card["finish"], card["advantage"], card["count"]) == ("b", "error", None, 2)


def test_it_says_which_trivial_replies_do_well(tmp_path, capsys, model_folder):
    rows = [{"prompt": f"{letter} cd", "answer": "so" if letter in "efg" else letter} for letter in "efghi"]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "f.py").write_text(
        "def has(completions, answer):\n    return [a in c for a, c in zip(answer, completions)]\n"
        "def short(completions):\n    return [-len(c) for c in completions]"
    )

    def check(reward):
        flags = ["--data.path", str(tmp_path / "p.jsonl"), "--rewards", json.dumps([{"name": reward}])]
        printed = run_check(tmp_path, capsys, model_folder(), *flags)
        return printed, re.findall("Warning: (.*) earns", printed)

    printed, warned = check(f"{tmp_path}/f.py:has")
    assert "an empty reply 0, a copy of the prompt 0.4, always 'so' 0.6\n" in printed and warned == ["always 'so'"]
    assert check(f"{tmp_path}/f.py:short")[1][0] == "an empty reply"


def test_it_samples_from_a_runs_newest_weights(tmp_path, capsys, model_folder):
    config = tiny.write_config(tmp_path, model_folder())

    def reward(*flags):
        preview.check(load_config([config, "--infer.group_size=16", *flags], ""), infer.run_episode, infer.sample_step)
        printed = capsys.readouterr().out
        return sum(map(float, re.findall(r"Completion \d+: reward (\S+)", printed))) / 16, printed

    before, _ = reward()
    tiny.run(config, "--steps=8", "--infer.group_size=16", "--infer.max_staleness=0", "--train.lr=0.03")
    after, printed = reward()
    assert after > before + 0.3 and "after 8 steps" in printed
    assert "after 8 steps" not in reward("--model.name", model_folder("gpt2"))[1]

"""Above staleness 0, a slow episode holds up only its own step. Episodes wait for events, so no test is timed."""

import json

import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx
from transformers import DynamicCache

from flatgrpo.engine import Request, SamplingParams, draw_uniforms
from flatgrpo.model import loading

import chatty
import decode
import forks
import textbook
import tiny

# A step has four episodes. The numbered one waits, between its two turns, until a file of the run exists.
ENVIRONMENT = """
import os, time

class Slow:
    made = 0

    def __init__(self, waits_for):
        self.waits_for = waits_for

    async def reset(self):
        self.number, Slow.made = Slow.made, Slow.made + 1

    def reply(self, messages):
        while len(messages) == 2 and not os.path.exists(self.waits_for.get(str(self.number), ".")):
            time.sleep(0.01)
        return "on" if len(messages) == 2 else None

    def get_reward(self):
        return self.number
"""


def write_config(folder, staleness, steps, waits_for):
    config = chatty.write_config(folder)
    (folder / "slow.py").write_text(ENVIRONMENT)
    waits_for = {number: str(folder / "out" / name) for number, name in waits_for.items()}
    flags = ["--chat.tools", "[]", "--chat.environment", "", "--rewards", "[]", "--steps", steps, "--train.lr", 0.01]
    flags += ["--environment.name", f"{folder}/slow.py:Slow"]
    flags += ["--environment.kwargs", json.dumps({"waits_for": waits_for}), "--weights.keep_last", steps]
    flags += ["--infer.prompts_per_step", 2, "--infer.group_size", 2, "--infer.max_new_tokens", 200]
    return [config, *flags, "--infer.max_staleness", staleness]


def rows_of(folder, step):
    return pq.read_table(folder / f"out/rollouts/step_{step:06d}").to_pylist()


def versions_of_turns(folder, row, newest):
    """Which weights give each turn's stored log-probabilities."""
    paths = [folder / "model", *(folder / f"out/weights/step_{number:06d}" for number in range(1, newest + 1))]
    expected = [textbook.logprobs(textbook.load(path), row["input_ids"], row["temperature"]) for path in paths]
    mask = [*row["loss_mask"], False]
    turns = [slice(i, mask.index(False, i)) for i in range(1, len(mask)) if mask[i] and not mask[i - 1]]
    return [
        [number for number, own in enumerate(expected) if row["logprobs"][turn] == approx(own[turn].tolist(), abs=1e-4)]
        for turn in turns
    ]


def test_later_steps_pass_a_slow_episode_as_far_as_the_staleness_allows(tmp_path):
    """Episode 0 is the first evaluation's."""
    flags = write_config(tmp_path, 2, 5, {1: "rollouts/step_000002/part-000-of-001.parquet"})
    tiny.run(*flags, "--eval.path", tmp_path / "prompts.jsonl", "--eval.every", 4, "--eval.max_prompts", 1)
    for step in range(5):
        rows = rows_of(tmp_path, step)
        assert len({row["reward"] for row in rows}) == 4  # no episode was dropped
        assert all(step - 2 <= row["policy_version"] <= step for row in rows)
    assert {row["policy_version"] for row in rows_of(tmp_path, 2)} == {0}
    assert {row["policy_version"] for row in rows_of(tmp_path, 4)} == {4}  # it follows an evaluation
    assert len(list((tmp_path / "out/evals").glob("*.json"))) == 3


def test_new_weights_load_under_an_episode_whose_tokens_keep_their_logprobs(tmp_path):
    """Step 1 starts on version 0, and step 2 cannot. Step 0 waits too, or the trainer might be first."""
    waits_for = {0: "../second", 4: "rollouts/step_000002/part-000-of-001.parquet"}
    flags = write_config(tmp_path, 1, 3, waits_for)
    (tmp_path / "slow.py").write_text(
        ENVIRONMENT.replace(
            "        while len",
            f"        if self.number == 4: open('{tmp_path}/second', 'w').close()\n        while len",
        )
    )
    tiny.run(*flags)
    slow = [row for row in rows_of(tmp_path, 1) if row["reward"] == 4]
    assert [turn for row in slow for turn in versions_of_turns(tmp_path, row, 2)] == [[0], [1]]
    assert {row["policy_version"] for row in slow} == {0}


def test_a_sampler_drops_the_steps_under_way_whose_weights_a_resume_abandoned(tmp_path):
    flags = [*write_config(tmp_path, 1, 4, {8: "never"}), "--checkpoint.every", 0]
    with forks.running("infer.py", *flags):
        with forks.running("train.py", *flags):
            tiny.until((tmp_path / "out/rollouts/step_000003/part-000-of-001.parquet").exists)
        tiny.script("train.py", *flags)  # from the start. Episode 8 of the old step 2 never ends.
    assert all(row["reward"] > 8 for row in rows_of(tmp_path, 2)) and len(tiny.read_metrics(tmp_path / "out")) == 4


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_a_row_in_flight_keeps_its_cache_and_shares_none_with_later_rows(model_folder, tmp_path, architecture):
    old, new = textbook.load(folder := model_folder(architecture)), textbook.nudged(folder)
    new.save_pretrained(tmp_path)
    engine = decode.engine(loading.load_model(folder, torch.float32, tiny.CPU))
    engine.end_tokens, prompt = set(), list(range(3, 38))
    early, late = (Request(prompt, SamplingParams(), uniforms) for uniforms in draw_uniforms([0], 2, 8))
    engine.submit(early)
    while len(early.ids) < 3:
        engine.step()
    drawn = len(early.ids)
    engine.load_weights(tmp_path)
    engine.submit(late)
    while engine.busy:
        engine.step()
    assert late.logprobs == approx(textbook.logprobs(new, prompt + late.ids)[len(prompt) :].tolist(), abs=1e-4)

    cache, inputs, expected = DynamicCache(config=old.config), prompt, []
    for place, token in enumerate(early.ids):
        with torch.no_grad():
            logits = (old if place < drawn else new)(torch.tensor([inputs]), past_key_values=cache).logits
        inputs, expected = [token], [*expected, logits[0, -1].log_softmax(-1)[token].item()]
    assert early.logprobs == approx(expected, abs=1e-4)

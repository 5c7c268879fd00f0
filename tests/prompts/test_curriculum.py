"""Mixes and curricula: which prompts a step gets."""

import json
import re
import shutil
from collections import Counter
from fractions import Fraction
from itertools import pairwise
from statistics import fmean, pstdev

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx

from flatgrpo import rollouts
from flatgrpo.config import Config, load_config
from flatgrpo.errors import UserError
from flatgrpo.files import numbered, write_json
from flatgrpo.prompts.curriculum import Curriculum, apportion, read_outcomes
from flatgrpo.runs.resume import Resume
from flatgrpo.runs.run_dir import RunDir, Version
from flatgrpo.task import Task

import chatty
import forks
import sourcing
import tiny

PART = "part-000-of-001.parquet"


def write_mix(folder, **sources):
    """The flags for a mix. Each source is its weight and its rows."""
    for name, (_, rows) in sources.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    mix = [{"name": name, "path": f"{folder}/{name}.jsonl", "weight": weight} for name, (weight, _) in sources.items()]
    return ["--data.path", "", "--data.mix", json.dumps(mix)]


def rows_of(letter, count):
    return [{"prompt": letter + "c" * (i % 20), "difficulty": str(i), "info": {"half": i % 2}} for i in range(count)]


@pytest.fixture
def course(model_folder, tmp_path):
    def load(*flags, function=None):
        if function:
            path = tmp_path / f"mine{len(list(tmp_path.glob('mine*')))}.py"
            path.write_text(f"import numpy as np\nweigh = {function}\n")
            flags = (*flags, "--data.curriculum", f"{path}:weigh")
        config = load_config([tiny.write_config(tmp_path, model_folder()), *map(str, flags)])
        return Curriculum(config, sourcing.sources(config))

    return load


def drawn(curriculum, step):
    return [(prompt.source, prompt.id) for prompt in curriculum.prompts(curriculum.pick(step))]


@pytest.mark.parametrize("weights", [(1, 1), (7, 0, 2), (0, 0, 1, 1000), (3, 1, 4, 1, 5, 9, 2, 6)])
def test_every_count_of_groups_is_split_by_the_weights_and_none_is_taken_back(weights):
    counts = np.array([apportion([*map(Fraction, weights)], count) for count in range(1100)])
    exact = np.outer(range(1100), weights) / sum(weights)
    assert abs(counts - exact).max() <= np.ceil(np.log2(len(weights))) / 2 and not counts[exact == 0].any()
    assert all(sorted(b - a) == [0] * (len(weights) - 1) + [1] for a, b in pairwise(counts))


def test_each_source_goes_through_its_own_epochs_and_attempts_stay_in_their_source(course, tmp_path):
    mix = write_mix(tmp_path, a=(0.2, rows_of("a", 10)), b=(0.1, rows_of("b", 10)), off=(0, rows_of("d", 3)))
    loaded = course(*mix)
    steps = [drawn(loaded, step) for step in range(20)]
    assert all(sorted(name for name, _ in step) == ["a", "a", "b"] for step in steps)
    a, b = ([row for step in steps for name, row in step if name == wanted] for wanted in "ab")
    assert all(sorted(rows[i : i + 10]) == list(range(10)) for rows in (a, b) for i in range(0, len(rows), 10))
    assert b[:10] != b[10:] and {step[0][0] for step in steps} == {"a", "b"}
    assert drawn(course(*mix), 13) == steps[13] != drawn(course(*mix, "--seed", 1), 13)
    again = drawn(course(*mix, "--infer.resample_rounds", 2), 0)
    assert [name for name, _ in again] == [name for name, _ in steps[0]] * 3 and len(set(again)) == 9


@pytest.mark.parametrize(
    ("mixed", "curriculum", "digest", "rows"),
    [
        (False, "", "1bb37abec15fd242", "482775578171187824258217"),
        (False, "learnable", "1bb37abec15fd242", "842157754281251784275148"),
        (True, "", "be984db29ad60ca2", "b5a8a4b1a7a2a5b2a2a1b7a8b7a1a5b4a1a4b5a7a2b7a7a8"),
        (True, "learnable", "be984db29ad60ca2", "b2a4a2b1a1a5a2b4a1a7b2a5b4a8a5b1a7a4b7a8a2b1a7a1"),
    ],
)
def test_the_order_and_the_digest_are_those_that_stored_runs_have(course, tmp_path, mixed, curriculum, digest, rows):
    """The expected values come from the release that stored the fixtures. A third of the rows need a stand-in."""
    some = [{"prompt": "a" * (i % 3)} for i in range(10)]
    mix = write_mix(tmp_path, a=(0.2, some), b=(0.1, some))
    flags = mix if mixed else ["--data.path", tmp_path / "a.jsonl"]
    write_json(tmp_path / "out/sampler.json", {})  # of such a run
    loaded = course(*flags, "--data.bad_prompts=skip", "--infer.resample_rounds=1", "--data.curriculum", curriculum)
    assert "".join(f"{name}{row}" for step in range(4) for name, row in drawn(loaded, step)) == rows
    assert Task(loaded.config).digests()["data_digest"].startswith(digest) and bool(loaded.metadata([])) == bool(
        curriculum
    )


@pytest.mark.parametrize("flags", [[], ["--data.curriculum", "learnable"]])
def test_a_skipped_prompt_gives_way_to_one_of_its_own_source(course, tmp_path, flags):
    holes = [{"prompt": "a" if i % 10 == 0 else ""} for i in range(30)]
    mix = write_mix(tmp_path, a=(2, holes), b=(1, rows_of("b", 5)))
    loaded = course(*mix, "--data.bad_prompts", "skip", *flags)
    steps = [[row for name, row in drawn(loaded, step) if name == "a"] for step in range(12)]
    assert {row for rows in steps for row in rows} == {0, 10, 20}
    assert all(len(set(rows) if flags else rows) == 2 for rows in steps)


def test_conversations_are_mixed_too_and_check_shows_each_source(model_folder, tmp_path):
    def talks(word):
        return [{"talk": [{"role": "user", "content": word}, {"role": "assistant", "content": word}]}]

    mix = write_mix(tmp_path, a=(2, talks("cat")), b=(1, talks("dog")), off=(0, talks("eel")))
    flags = [tiny.write_config(tmp_path, model_folder()), *mix, "--data.messages_column=talk"]
    flags += ["--loss.primary.function", "sft"]
    found = [(row["source"], json.loads(row["messages"])[0]["content"]) for row in chatty.roll_out(*flags, workers=2)]
    assert sorted(found) == [("a", "cat"), ("a", "cat"), ("b", "dog")]
    shown = tiny.script("run.py", *flags, "--check").stdout
    assert re.findall(r"(?s)/(\w+)\.jsonl, row 1.*?user: (\w+)", shown) == [("a", "cat"), ("b", "dog")]


def test_a_users_weights_are_followed_within_each_source(course, tmp_path):
    mix = write_mix(tmp_path, a=(1, rows_of("a", 4)), b=(2, rows_of("b", 6)))
    function = "lambda r, step: r.column('difficulty') if r.source == 'a' else r.column('info.half') == step % 2"
    loaded = course(*mix, function=function)
    steps = [sorted((x.source.name, x.row) for x in loaded.pick(step)) for step in range(900)]
    assert Counter(step[0][1] for step in steps) == approx({1: 150, 2: 300, 3: 450}, abs=40)
    assert all(x != y and x % 2 == y % 2 == step % 2 for step, (_, (_, x), (_, y)) in enumerate(steps))
    assert drawn(course(function="lambda r: [0, 0, 1, 0]"), 0) == [("", 2)] * 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("lambda r: None", "returned None. Return one number for each of the 4 rows"),
        ("lambda r: {0: 1}", "returned {0: 1}"),
        ("lambda r: [1, 2]", "weights of shape (2,)"),
        ("lambda r: [1, -1, 1, 1]", "prompts.jsonl, row 2 at step 0"),
        ("lambda r: 1 - r.reward", "gave the weight nan"),
        ("lambda r: r.drawn", "the weight 0 at step 0"),
        ("lambda r, epoch: 1", "may take `step` and `max_steps`"),
        ("lambda r: r.column('level')", 'has no column "level"'),
        ("lambda r: r.column('answer')", "row 1: data.curriculum cannot read \"answer\" from 'a'"),
    ],
)
def test_a_mistake_in_a_users_function_is_named_before_the_run(course, function, message):
    with pytest.raises(UserError, match=re.escape(message)):
        course(function=function)


@pytest.mark.parametrize(("scale", "jitter"), [(1, 0), (-300, 0.02)])
def test_learnable_favours_mixed_groups_starves_none_and_notices_a_change(course, tmp_path, scale, jitter):
    """Rows 0 to 19 are solved half of the time, and from step 60 on rows 20 to 39 are instead."""
    flags = ["--infer.prompts_per_step", 8, "--data.curriculum", "learnable"]
    loaded, random, steps = course(*write_mix(tmp_path, a=(1, rows_of("a", 80))), *flags), np.random.default_rng(0), []
    for step in range(150):
        steps.append([pick.row for pick in loaded.pick(step)])
        for row in steps[-1]:
            solved = random.random(8) < (0.5 if row // 20 == (step >= 60) else row % 2)
            loaded.records["a"].add(row, step, (scale * (solved + jitter * random.random(8))).tolist())
    assert all(len(set(rows)) == 8 for rows in steps) and len(np.unique(steps[:30])) == 80
    assert np.mean(np.array(steps[20:60]) // 20 == 0) > 0.65 and np.mean(np.array(steps[110:]) // 20 == 1) > 0.65
    assert len(np.unique(steps[60:])) == 80


def test_records_are_of_finished_steps_of_live_weights_and_of_the_present_rows(course, tmp_path):
    def sample(step, rewards):
        metadata = loaded.metadata(zip(loaded.pick(step), rewards, strict=False))
        rollouts.write(RunDir(loaded.config).rollouts(step) / PART, [], metadata)

    def seen(step, attempt):
        loaded.catch_up(step, Version(step - 1, f"{attempt}-{step - 1}", {"x": 1, attempt: step - 1}))
        loaded.pick(step)
        return loaded.records["a"]

    function = "lambda r: np.add(r.drawn, 1, out=r.drawn) * [0, 1]"  # it writes into its records
    loaded = course(*write_mix(tmp_path, a=(1, rows_of("a", 2))), function=function)
    for step, rewards in enumerate([[[0, 4], []], [[1, 1]], [[9, 9]]]):
        sample(step, rewards)
    known = seen(3, "x")  # at a staleness of 1, step 2 is not in yet
    assert (known.drawn.tolist(), known.mixed.tolist(), known.last_step.tolist()) == ([0, 3], [0, 1], [-1, 1])
    assert (known.reward[1], known.spread[1]) == (1.5, 0.5)
    sample(1, [[7, 7]])
    assert [group.tolist() for group in seen(3, "y").groups[1]] == [[0, 4], [], [7, 7]]
    loaded = course(*write_mix(tmp_path, a=(1, rows_of("b", 2))), function=function)
    assert not seen(3, "y").drawn.any()


def test_a_resume_takes_other_weights_and_sources_but_not_another_template(tmp_path):
    def go_on(*mix):
        Resume(RunDir(Config(model={"name": "m"}, data={"mix": mix}, output_dir=tmp_path))).begin()
        (tmp_path / "metrics.jsonl").touch()

    go_on({"name": "a", "path": "a"})
    rollouts.write(waiting := tmp_path / "rollouts" / "step_000000" / PART, [], {"weights_id": "base"})
    go_on({"name": "b", "path": "b", "system_prompt": "hi"}, {"name": "a", "path": "other", "weight": 3})
    assert not waiting.exists()
    with pytest.raises(UserError, match=r'system_prompt of "b" in data\.mix was "hi" and is now null'):
        go_on({"name": "b", "path": "b"})


def test_a_curriculum_survives_a_kill_pruning_and_other_workers(model_folder, tmp_path):
    out, whole, config = (
        tmp_path / "out",
        tmp_path / "whole",
        tiny.write_config(tmp_path, model_folder(), reward="some"),
    )
    with (tmp_path / "rewards.py").open("a") as file:
        file.write(
            "import os, time\n"
            "def some(prompts, completion_ids, trainer_state, **_):\n"
            f"    while trainer_state.global_step == 5 and os.path.exists(r'{tmp_path}/gate'): time.sleep(0.01)\n"
            "    return [len(p) % 2 * sum(ids) for p, ids in zip(prompts, completion_ids)]\n"
        )
    flags = [config, *write_mix(tmp_path, a=(2, rows_of("a", 8)), b=(1, rows_of("b", 4))), "--steps", 7]
    flags += ["--data.curriculum=learnable", "--infer.resample_rounds=1", "--infer.max_staleness=0"]
    tiny.run(*flags, "--output_dir", whole)

    flags += ["--checkpoint.every=3", "--rollouts.keep_last=1"]
    (tmp_path / "gate").touch()
    processes = [forks.start(script, *flags) for script in ("train.py", "infer.py")]
    try:
        tiny.until(lambda: (out / "weights" / "step_000005").exists())
    finally:
        for process in processes:
            process.kill()
            process.join()
    (tmp_path / "gate").unlink()
    assert "resuming after step 3" in tiny.run(*flags, workers=2).stdout
    assert list(numbered(out / "curriculum")) == list(range(6)) and not (whole / "curriculum").exists()
    settings = load_config(list(map(str, flags)))
    killed_run, whole_run = RunDir(settings), RunDir(settings.model_copy(update={"output_dir": whole}))
    steps = [read_outcomes(killed_run, step) for step in range(7)]
    assert steps == [read_outcomes(whole_run, step) for step in range(7)]
    assert torch.allclose(tiny.flat(out / "final"), tiny.flat(whole / "final"), atol=1e-3)

    # The rollouts hold each group's last attempt. The records hold those that were dropped too.
    for step, groups in enumerate(steps):
        rows = pq.read_table(whole_run.rollouts(step) / PART).to_pylist()
        for i, last in {group["slot"] % 3: group for group in groups}.items():
            kept = [(row["source"], row["prompt_id"], row["reward"]) for row in rows if row["group_id"] == i]
            assert kept == [(last["source"], last["prompt_id"], reward) for reward in last["rewards"]]
        assert len(groups) == 3 + sum(pstdev(group["rewards"]) == 0 for group in groups[:3])
    assert fmean(map(len, steps)) > 3

    # A sampler that had read nothing would choose otherwise.
    blind = Curriculum(settings, sourcing.sources(settings))
    assert [drawn(blind, n)[:3] for n in range(7)] != [[(x["source"], x["prompt_id"]) for x in s[:3]] for s in steps]

    # It goes on while the samplers run ahead, and around evaluations.
    shutil.copy(tmp_path / "b.jsonl", held_out := tmp_path / "held_out.jsonl")
    tiny.run(*flags, "--steps=12", "--infer.max_staleness=2", "--eval.path", held_out, "--eval.every=3", workers=2)
    assert len(tiny.read_metrics(out)) == 12 and list(numbered(out / "evals")) == [9, 12]

"""Whole runs that meet a failing reward, a dead sampler or Ctrl-C."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import psutil
import pyarrow.parquet as pq
import pytest
import torch

from flatgrpo.reaper import alive

import forks
import tiny

ON_POLICY = ["--infer.max_staleness", 0]
REWARDS = """
import ctypes, itertools, os, pathlib, subprocess, time
from flatgrpo import watchdog
watchdog.GRACE_SECONDS = 0.2
here, calls = pathlib.Path(__file__).parent, itertools.count(1)

def note(name):
    with (here / name).open("a") as file:
        file.write(f"{os.getpid()}\\n")

def stand_still():  # in C, holding the interpreter's lock, and deaf to signals
    note("stuck")
    sum(itertools.repeat(1))

def flaky(completions, **_):
    if next(calls) % 6 == 0:
        raise ConnectionError("the judge is down")
    return count_a(completions)

def ends_at_3(completions, trainer_state):
    if trainer_state.global_step >= 3 and not (here / "mended").exists():
        raise ConnectionError("the judge is down")
    return count_a(completions)

def stuck_at_1(prompts, completions, trainer_state):
    if trainer_state.global_step == 1 and "b" in prompts:
        stand_still()
    return count_a(completions)

def stuck_with_a_child(completions):
    (here / "child").write_text(str(subprocess.Popen(["sleep", "100"], start_new_session=True).pid))
    stand_still()

def slow_term(logprobs):
    note("training")
    time.sleep(100)

def failing_term(logprobs, weight):
    assert not (here / "out/trained/step_000001").exists()
    return -weight * logprobs
"""


@pytest.fixture
def configure(model_folder, tmp_path):
    def write(reward, **options):
        config = tiny.write_config(tmp_path, model_folder(), reward=reward, **options)
        with (tmp_path / "rewards.py").open("a") as file:
            file.write(REWARDS)
        return config

    return write


def steps_done(out):
    return (out / "metrics.jsonl").read_text().count("\n") if (out / "metrics.jsonl").exists() else 0


def checkpointed_step(out):
    return max(int(path.name.removeprefix("step_")) for path in out.glob("checkpoints/step_" + "[0-9]" * 6))


def samplers(launcher):
    return [p for p in psutil.Process(launcher.pid).children() if tiny.script_of(p) == "infer.py" and alive(p)]


def test_60_steps_with_a_flaky_reward_and_two_ctrl_c_repeat_nothing_and_end_as_if_undisturbed(configure, tmp_path):
    out, flags, printed = tmp_path / "out", [*ON_POLICY, "--steps", 60, "--train.lr", 0.001], ""
    config = configure("flaky")
    for steps in (15, 40):
        with forks.running("run.py", config, *flags) as launcher:
            tiny.until(lambda: steps_done(out) >= steps)  # noqa: B023
            os.kill(launcher.pid, signal.SIGINT)
            launcher.join(25)
        assert launcher.exitcode == 130 and checkpointed_step(out) == steps_done(out) < 60
        assert launcher.output().endswith("Stopped by SIGINT.\n")
        printed += launcher.output()
    printed += tiny.run(config, *flags).stdout
    assert [int(step) for step in re.findall(r"step +(\d+)/60", printed)] == list(range(1, 61))
    assert printed.count("the judge is down; retry 1 of 2") >= 7

    tiny.run(configure("count_a"), *flags, "--output_dir", tmp_path / "undisturbed")
    assert torch.equal(tiny.flat(out / "final"), tiny.flat(tmp_path / "undisturbed" / "final"))
    assert tiny.read_metrics(out)[-1]["grad_norm"] > 0


def test_a_reward_that_keeps_failing_stops_the_run_with_a_checkpoint(configure, tmp_path):
    flags = [configure("ends_at_3"), *ON_POLICY, "--steps", 5]
    result = tiny.script("run.py", *flags, check=False)
    assert result.returncode == 1 and result.stdout.endswith("ends_at_3 raised ConnectionError: the judge is down\n")
    assert checkpointed_step(tmp_path / "out") == 3 and "retry 2 of 2" in result.stdout
    assert 'raise ConnectionError("the judge is down")' in result.stdout  # the traceback comes before that last line
    (tmp_path / "mended").touch()
    assert "resuming after step 3" in tiny.run(*flags).stdout


@pytest.mark.parametrize("ranks", [1, 2])
def test_failures_that_are_let_pass_are_counted_until_no_step_has_a_valid_sample(configure, tmp_path, ranks):
    out, flags = tmp_path / "out", [configure("ends_at_3"), "--infer.on_reward_error", "invalid", "--steps", 12]
    result = tiny.run(*flags, ranks=ranks, check=False)
    assert re.search("5 steps in a row have had no valid sample.*the judge is down", result.stdout)
    assert [(m["reward_error_frac"], m["invalid_frac"]) for m in tiny.read_metrics(out)] == [(0, 0)] * 3 + [(1, 1)] * 4
    assert result.returncode == 1 and checkpointed_step(out) == 7
    (tmp_path / "mended").touch()
    tiny.run(*flags)
    assert [m["reward_error_frac"] for m in tiny.read_metrics(out)[7:]] == [0] * 5


def test_a_loss_term_that_fails_leaves_a_checkpoint_of_the_finished_steps(configure, tmp_path):
    flags = [configure("count_a"), "--data.fake", "--loss.primary.function", f"{tmp_path}/rewards.py:failing_term"]
    result = tiny.script("train.py", *flags, check=False)
    assert "failing_term failed" in result.stdout and checkpointed_step(tmp_path / "out") == 2


def test_a_sampler_that_is_stuck_in_c_is_ended_and_that_counts_as_an_attempt(configure, tmp_path):
    flags = [configure("stuck_at_1", prompts="abc"), *ON_POLICY, "--infer.reward_timeout", 1]
    result = tiny.script("run.py", *flags, "--infer.reward_retries", 1, check=False)
    assert result.returncode == 1 and "stuck_at_1 did not return in 1 s" in result.stdout.splitlines()[-1]
    assert len(set(pids := (tmp_path / "stuck").read_text().split())) == len(pids) == 2
    assert checkpointed_step(tmp_path / "out") == 1

    # Started by hand, the sampler has to be started again by hand.
    flags += ["--infer.reward_retries", 0, "--infer.on_reward_error", "invalid"]
    with forks.running("train.py", *flags) as trainer:
        tiny.until(lambda: "trainer: " in trainer.output())
        killed = tiny.script("infer.py", *flags, check=False)
        assert killed.returncode == -signal.SIGKILL and "cannot be interrupted" in killed.stdout
        forks.finish([trainer, forks.start("infer.py", *flags)])
    rows = pq.read_table(tmp_path / "out/rollouts/step_000001").to_pylist()
    assert len(rows) == 12 and all((row["reward"] is None) == (row["prompt"] == "b") for row in rows)
    assert [m["reward_error_frac"] for m in tiny.read_metrics(tmp_path / "out")] == [0, pytest.approx(1 / 3), 0]


def test_kill_9_of_the_launcher_also_ends_a_sampler_that_is_stuck_in_c_and_what_it_started(configure, tmp_path):
    with forks.running("run.py", configure("stuck_with_a_child")) as launcher:
        tiny.until((tmp_path / "stuck").exists)
        family = psutil.Process(launcher.pid).children(recursive=True)
        assert int((tmp_path / "child").read_text()) in [process.pid for process in family]
    tiny.until(lambda: not any(map(alive, family)), seconds=5)


def test_a_killed_sampler_is_started_again_three_times_and_then_the_run_stops_with_a_checkpoint(configure, tmp_path):
    out = tmp_path / "out"
    with forks.running("run.py", configure("count_a"), "--steps", 10**6) as launcher:
        for kill in range(4):
            if kill < 2:  # the run goes on; the later ones are killed as they start
                enough = steps_done(out) + 4
                tiny.until(lambda: steps_done(out) >= enough)  # noqa: B023
            tiny.until(lambda: launcher.output().count("Starting it again") == kill and samplers(launcher))  # noqa: B023
            (tmp_path / "run.toml").write_text("edited for the next experiment")
            samplers(launcher)[0].kill()
        launcher.join(25)
    assert launcher.exitcode == 1 and launcher.output().splitlines()[-1].startswith("The sampler 0 was killed by SIGK")
    assert checkpointed_step(out) == steps_done(out)


@pytest.mark.parametrize("script", ["run.py", "train.py"])
def test_a_second_ctrl_c_leaves_at_once(configure, tmp_path, script):
    flags = [configure("count_a"), "--data.fake", "--loss.primary.function", f"{tmp_path}/rewards.py:slow_term"]
    with forks.running(script, *flags) as process:
        tiny.until((tmp_path / "training").exists)
        os.kill(process.pid, signal.SIGINT)
        process.join(0.5)
        assert process.is_alive()  # it is finishing the step
        os.kill(process.pid, signal.SIGINT)
        process.join(20)
        assert process.exitcode == 130
    with contextlib.suppress(psutil.NoSuchProcess):  # an orphan is a zombie until init gets round to it
        assert not alive(psutil.Process(int((tmp_path / "training").read_text().split()[0])))


def test_ctrl_c_saves_a_trainer_whose_output_has_lost_its_reader(configure, tmp_path):
    command = [sys.executable, "train.py", configure("count_a"), "--data.fake", "--steps", "1000000"]
    with subprocess.Popen([*command, "--checkpoint.every", "0"], cwd=tiny.ROOT, stdout=subprocess.PIPE) as trainer:
        try:
            trainer.stdout.readline()
            trainer.stdout.close()  # as Ctrl-C ends a `tee`
            tiny.until(lambda: steps_done(tmp_path / "out") > 3, seconds=30)
            trainer.send_signal(signal.SIGINT)
            assert trainer.wait(25) == 130
        finally:
            trainer.kill()
    assert checkpointed_step(tmp_path / "out") == steps_done(tmp_path / "out")

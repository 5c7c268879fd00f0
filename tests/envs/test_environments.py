import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
import torch
from pytest import approx

from flatgrpo import rollouts
from flatgrpo.errors import UserError
from flatgrpo.model import loading
from flatgrpo.trainer.policy import Policy
from flatgrpo.user_code import load_function

import chatty
import forks
import pictured
import stepping
import textbook
import tiny

CALL = chatty.CALL + "</s>"
CLASSES = '''
import asyncio, itertools, multiprocessing, os, pathlib, signal, sqlite3, subprocess, threading, time, weakref
from typing import Literal

EVENTS, LOOPS, NUMBERS = [], set(), itertools.count()

class Ledger:
    """As written for TRL, with state that only its own thread may touch."""
    def __init__(self):
        self.db = sqlite3.connect(":memory:")
        self.db.execute("create table sums (n)")
        self.calls = 0

    def reset(self, **row):
        self.row = row
        return " " + row["answer"] * 2

    def add(self, a: int, b: int) -> int:
        """Add.

        Args:
            a: One number.
            b: Another.
        """
        self.calls += 1
        self.db.execute("insert into sums values (?)", [a + b])
        return self.get_reward()

    def get_reward(self):
        return self.db.execute("select coalesce(sum(n), 0) from sums").fetchone()[0]

    @property
    def never(self):
        raise AssertionError

def calls(environments, prompts, answer, **_):
    EVENTS.append("scored")
    assert all(e.row == {"prompt": p[0]["content"][:-3], "answer": a} for e, p, a in zip(environments, prompts, answer))
    return [e.calls for e in environments]

def from_factory():
    return Ledger()

def adding(function):
    def add(self, a: int, b: int) -> int:
        return function(self)
    add.__doc__ = Ledger.add.__doc__
    return add

class Closed(Ledger):
    def close(self):
        self.db.close()
        EVENTS.append("closed")

class Meeting:
    """Nobody gets past the first turn until all 24 episodes are there."""
    barrier, met = threading.Barrier(24), False
    def reset(self):
        pass
    def reply(self, messages):
        if not self.met:
            self.met = self.barrier.wait(30) >= 0
        return None
    def get_reward(self):
        return self.met

class AsyncMeeting:
    here = 0
    async def reset(self):
        LOOPS.add(asyncio.get_running_loop())
    async def reply(self, messages):
        AsyncMeeting.here += 1
        while AsyncMeeting.here % 24:
            await asyncio.sleep(0.01)
    async def get_reward(self):
        LOOPS.add(asyncio.get_running_loop())
        return 1
    async def close(self):
        LOOPS.add(asyncio.get_running_loop())

async def async_reward(completions):
    LOOPS.add(asyncio.get_running_loop())
    return [0] * len(completions)

class Plain:
    def reset(self):
        pass
    def close(self):
        EVENTS.append("closed")

class Stuck(Plain):
    add = adding(lambda self: time.sleep(60))

class AsyncStuck(Plain):
    add = adding(lambda self: asyncio.sleep(60))

class Blocking(Plain):
    async def _block(self):
        time.sleep(0.6)
    add = adding(_block)

class Wordy(Plain):
    add = adding(lambda self: "x" * 50)

class Dice(Plain):
    def reset(self):
        return [{"type": "text", "text": " " + "ab"[next(NUMBERS) % 2]}]

class Broken(Plain):
    def reset(self, answer):
        if answer == "o":
            raise OSError("no room")

class Flaky(Plain):
    def reset(self):
        if next(NUMBERS) == 0:
            raise OSError("no room")

class Rude(Plain):
    def reply(self, messages):
        raise OSError("no room")

class Endless(Plain):
    def reset(self):
        return "x" * 3000

class Waiting:
    def __init__(self, folder):
        self.file = pathlib.Path(folder) / f"open-{next(NUMBERS)}"
    def reset(self):
        self.file.touch()
    def reply(self, messages):
        (self.file.parent / "waiting").touch()
        time.sleep(600)
    def close(self):
        self.file.unlink()

class Starting(Plain):
    """The first fails once the second is in its constructor and the third in its reset."""
    there = threading.Barrier(3)
    def __init__(self):
        self.number = next(NUMBERS)
        self._linger(1)
    def reset(self):
        self._linger(2)
        if self.number == 0:
            self.there.wait(30)
            raise OSError("no room")
        self.ready = True
    def _linger(self, number):
        if self.number == number:
            self.there.wait(30)
            time.sleep(0.3)
    def close(self):
        EVENTS.append((self.number, hasattr(self, "ready")))

class Late(Plain):
    """The first constructor ends only after it was given up."""
    second, made = threading.Event(), threading.Event()
    def __init__(self):
        if next(NUMBERS) == 0:
            self.second.wait(30)
            self.made.set()
    def reset(self):
        self.second.set()
        self.made.wait(30)

class Forking(Plain):
    def reset(self):
        child = multiprocessing.get_context("fork").Process(target=lambda: os.kill(os.getpid(), signal.SIGTERM))
        child.start()
        child.join()
        EVENTS.append(child.exitcode)

class Counted:
    alive = weakref.WeakSet()
    def reset(self):
        self.alive.add(self)
        EVENTS.append(len(self.alive))

def nothing(completions):
    return [0] * len(completions)

class Board(Plain):
    def add(board: "Board", a: int, b: int) -> dict:
        return {(a, b): "x"}
    @staticmethod
    def other(a: int, b: int):
        pass
    add.__doc__ = other.__func__.__doc__ = Ledger.add.__doc__

class Shell:
    def reset(self):
        self.child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    def get_reward(self):
        return 0
    def close(self):
        self.child.stdin.close()
        EVENTS.append(self.child.wait(10))

def in_a_helper(solution_str):
    return 1

def typed(n: int, x: float = 1, side: Literal["left", "right"] = "left", names: list[str] = None):
    """Show the arguments.

    Args:
        n: A.
        x: B.
        side: C.
        names: D.
    """
    return repr((n, x, side, names))

async def ask() -> str:
    """Use the loop of the first call."""
    LOOPS.add(asyncio.get_running_loop())
    (loop,) = LOOPS
    loop.call_soon((answer := loop.create_future()).set_result, "fine")
    return await answer

class Crowd:
    def reset(self):
        self.thread = threading.current_thread()
    def _check(self):
        EVENTS.append(threading.active_count())
        return self.thread is threading.current_thread()
    def reply(self, messages):
        self.replied_there = self._check()
    def get_reward(self):
        return self.replied_there and self._check()

class Slow(Plain):
    add = adding(lambda self: time.sleep(1))

class Jittery(Plain):
    add = adding(lambda self: asyncio.sleep(os.urandom(1)[0] / 1e5))

class Painter(Plain):
    def reset(self):
        return [{"type": "text", "text": "Look."}, {"type": "image", "image": object()}]

class NoReset:
    pass

class Helper(Plain):
    def tidy(self):
        pass

class Needy:
    def reset(self, level):
        pass
'''


@pytest.fixture
def play(tmp_path):
    config = chatty.write_config(tmp_path)
    (file := tmp_path / "classes.py").write_text(CLASSES)

    def flags(name, *more, rewards=("functions.py:length",)):
        listed = json.dumps([{"name": f"{tmp_path}/{reward}"} for reward in rewards])
        plain = ["--chat.tools", "[]", "--chat.environment", "", "--infer.reward_pause", "0", "--rewards", listed]
        return [config, *plain, "--environment.name", name if ":" in name else f"{file}:{name}", *map(str, more)]

    def play(*arguments, step=0, **options):
        return chatty.roll_out(*flags(*arguments, **options), step=step)

    play.folder = tmp_path
    play.task = lambda *arguments, **options: chatty.load_task(*flags(*arguments, **options))
    play.flags, play.module = flags, sys.modules[load_function(f"{file}:calls", "").__module__]
    return play


def results(record):
    return [message["content"] for message in json.loads(record["messages"]) if message["role"] == "tool"]


def last_rows(records):
    return list({record["episode_id"]: record for record in records}.values())


def assert_sampled_in_context(records, tmp_path):
    model = textbook.load(tmp_path / "model")
    for row in records:
        expected = textbook.logprobs(model, row["input_ids"], 0.9).tolist()
        assert row["logprobs"] == approx([x * m for x, m in zip(expected, row["loss_mask"], strict=True)], abs=1e-4)


@pytest.mark.parametrize(("name", "concurrency"), [("Closed", "auto"), ("Closed", 1), ("from_factory", 3)])
def test_each_episode_has_its_own_state_which_rewards_see_before_it_is_closed(play, tmp_path, name, concurrency):
    records = play(name, "--environment.concurrency", concurrency, rewards=["classes.py:calls"])
    own = "reward_Closed" if name == "Closed" else "reward_Ledger"
    for row in last_rows(records):
        sums = [int(text) for text in results(row) if text.isdecimal()]
        assert sums == [3 * (call + 1) for call in range(len(sums))]
        assert (row["reward_calls"], row[own], row["reward"]) == (len(sums), 3 * len(sums), 4 * len(sums))
        question = chatty.PROMPTS[row["prompt_id"]]
        assert chatty.turns(row)[0][0].startswith(f"<s>[add]user:{question} {question[0] * 2}</s>")
    assert max(row["reward_calls"] for row in records) > 1
    assert ["scored"] + ["closed"] * 24 * (name == "Closed") == play.module.EVENTS
    assert_sampled_in_context(records, tmp_path)


def test_all_episodes_wait_side_by_side(play):
    records = play("Meeting", "--infer.max_new_tokens", 60, "--infer.batch_size", 5, rewards=[])
    assert [row["reward"] for row in records] == [1] * 24


def test_async_methods_and_rewards_share_one_loop_over_steps(play):
    for step in range(2):
        records = play("AsyncMeeting", "--infer.max_new_tokens", 60, rewards=["classes.py:async_reward"], step=step)
        assert [row["reward"] for row in records] == [1] * 24
    assert len(play.module.LOOPS) == 1


@pytest.mark.parametrize(
    ("name", "more"), [("Stuck", []), ("AsyncStuck", []), ("Stuck", ["--environment.concurrency", 1])]
)
def test_an_overdue_call_is_abandoned_and_the_model_is_told(play, name, more):
    records = play(name, "--environment.timeout", 0.5, "--chat.max_turns", 2, "--infer.group_size", 2, *more)
    late = Counter(text for row in last_rows(records) for text in results(row))[
        "Error: TimeoutError: no answer in 0.5 s"
    ]
    assert late and play.module.EVENTS == ["closed"] * 8
    assert sum(row["tool_timeouts"] for row in last_rows(records)) == late


def test_an_async_tool_that_blocks_the_loop_does_not_hang_the_run(play, capsys):
    flags = [
        "--environment.timeout",
        0.5,
        "--chat.max_turns",
        2,
        "--infer.prompts_per_step",
        1,
        "--infer.group_size",
        2,
    ]
    chatty.play(
        play.task("Blocking", *flags, "--infer.max_new_tokens", 100, rewards=["classes.py:async_reward"]),
        [CALL, "</s>"],
    )
    assert "blocks the event loop" in capsys.readouterr().out and play.module.EVENTS == ["closed"] * 2


def test_a_long_result_is_cut_and_turns_calls_and_errors_are_counted(play):
    rows = last_rows(play("Wordy", "--environment.max_result_chars", 20))
    assert "x" * 20 + "\n[Cut: 30 more characters.]" in [text for row in rows for text in results(row)]
    for row in rows:
        said = sum(message["role"] == "assistant" for message in json.loads(row["messages"]))
        errors = [text for text in results(row) if not text.startswith("x")]
        assert (row["turns"], row["tool_calls"], row["tool_errors"]) == (said, len(results(row)), len(errors))


def test_members_of_a_group_may_get_different_prompts(play, tmp_path):
    records = play("Dice", "--environment.concurrency", 1)
    assert [row["prompt"][-16] for row in records] == list("ab" * 12)
    assert [row["group_id"] for row in records] == sorted([0, 1, 2, 3] * 6)
    assert_sampled_in_context(records, tmp_path)


def test_a_failed_reset_is_tried_again_on_a_fresh_instance(play):
    assert all(row["reward"] for row in play("Flaky")) and play.module.EVENTS == ["closed"] * 25


def test_a_reset_that_keeps_failing_stops_the_run_or_leaves_its_episodes_unscored(play):
    with pytest.raises(RuntimeError, match=r"Broken.reset raised OSError on .*prompts.jsonl, row 1: no room"):
        play("Broken", "--infer.prompts_per_step", 5, "--infer.reward_retries", 0, "--environment.concurrency", 1)
    assert play.module.EVENTS
    for row in play("Broken", "--infer.prompts_per_step", 5, "--infer.on_reward_error", "invalid"):
        failed = row["prompt_id"] == 0
        assert (row["reward"] is None, "no room" in row.get("scoring_error", "")) == (failed, failed)
        assert any(row["loss_mask"]) != failed


def test_instances_that_are_starting_when_the_run_stops_are_closed_once_they_have(play, capsys):
    with pytest.raises(RuntimeError, match="no room"):
        play("Starting", "--infer.prompts_per_step", 1, "--infer.group_size", 3, "--infer.reward_retries", 0)
    assert sorted(play.module.EVENTS) == [(0, False), (1, True), (2, True)]
    assert capsys.readouterr().out.count("set infer.on_reward_error") == 1


def test_an_instance_whose_constructor_was_late_is_closed_and_is_no_timeout_of_a_tool(play):
    flags = ["--infer.prompts_per_step", 1, "--infer.group_size", 1, "--environment.timeout", 0.5]
    records = play("Late", *flags, "--chat.tools", json.dumps([f"{play.folder}/functions.py:add"]))
    assert play.module.EVENTS == ["closed"] * 2 and records[-1]["tool_timeouts"] == 0


def test_sigterm_ends_a_process_that_an_instance_has_forked(play):
    play("Forking", "--infer.prompts_per_step", 1, "--infer.group_size", 1)
    assert [-signal.SIGTERM, "closed"] == play.module.EVENTS


def test_a_reward_in_a_helper_keeps_no_pipe_of_an_instance_open(play):
    play("Shell", "--infer.prompts_per_step", 1, "--infer.group_size", 1, rewards=["classes.py:in_a_helper"])
    assert play.module.EVENTS == [0]


def test_dynamic_sampling_goes_by_get_reward_alone(play):
    play("Shell", "--infer.prompts_per_step", 1, "--infer.group_size", 2, "--infer.resample_rounds", 1, rewards=[])
    assert play.module.EVENTS == [0] * 4


def test_instances_are_let_go_before_a_group_is_sampled_again(play):
    play("Counted", "--infer.resample_rounds", 1, "--environment.concurrency", 1, rewards=["classes.py:nothing"])
    assert [*range(1, 25)] * 2 == play.module.EVENTS


def test_a_method_is_described_without_its_instance_and_any_result_becomes_text(play):
    schemas = play.task("Board").template.tools
    assert [schema["function"]["parameters"]["required"] for schema in schemas] == [["a", "b"]] * 2
    assert "{(1, 2): 'x'}" in [text for row in play("Board") for text in results(row)]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Rude", "Rude.reply raised OSError"),
        ("Endless", "8 new ones exceed .* 2048"),
    ],
)
def test_a_failed_reply_or_an_overlong_prompt_follows_the_same_rule(play, name, cause):
    with pytest.raises((RuntimeError, UserError), match=cause):
        play(name)
    assert play.module.EVENTS == ["closed"] * 24
    ended = [row for row in play(name, "--infer.on_reward_error", "invalid") if row["finish_reason"] != "length"]
    assert ended and all(row["reward"] is None and re.search(cause, row["scoring_error"]) for row in ended)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["NoReset"], "NoReset has no method reset"),
        (["Painter"], "Painter.reset returned an image"),
        (["Helper"], r'Cannot describe the method tidy .* start its name with "_"'),
        (["Needy"], r'no column "level".*Needy.reset needs it'),
        (["Plain", "--environment.kwargs.size", 3], "unexpected keyword argument 'size'.*Fix environment.kwargs"),
        (["Plain", "--data.path", ""], r"Plain, seed \d+ is empty, and reset returned no text"),
        (["Plain", "--rewards", "[]"], "Give Plain a method get_reward"),
    ],
)
def test_a_class_that_cannot_work_is_refused(play, arguments, message):
    with pytest.raises(UserError, match=message):
        play(*arguments)


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        ({"n": 1, "x": 2, "names": None}, "(1, 2, 'left', None)"),
        ({"n": "1"}, 'Error: TypeError: the argument "n" is "1". Input should be a valid integer.'),
        ({"n": True}, 'Error: TypeError: the argument "n" is true.'),
        (
            {"n": 1, "side": "up"},
            "Error: TypeError: the argument \"side\" is \"up\". Input should be 'left' or 'right'.",
        ),
        ({"n": 1, "names": ["a", 2]}, 'Error: TypeError: the argument "names"'),
        ({"n": 1, "names": ["\ud800"]}, "Error: TypeError: "),
        ({}, "Error: TypeError: typed() missing 1 required positional argument: 'n'"),
    ],
)
def test_arguments_are_checked_against_the_hints_and_never_cast(play, arguments, answer):
    task = play.task("Plain", "--chat.tools", json.dumps([f"{play.folder}/classes.py:typed"]))
    _, (result,) = chatty.answers(
        task, f"<tool_call>{json.dumps({'name': 'typed', 'arguments': arguments})}</tool_call>"
    )
    assert result["content"].startswith(answer)


def test_an_async_tool_keeps_its_loop_from_call_to_call(play):
    task = play.task("Plain", "--chat.tools", json.dumps([f"{play.folder}/classes.py:ask"]))
    for _ in range(3):
        assert chatty.answers(task, '<tool_call>{"name": "ask"}</tool_call>')[1][0]["content"] == "fine"


def test_2560_episodes_share_a_bounded_pool_and_each_keeps_its_thread(play):
    before = threading.active_count()
    task = play.task("Crowd", "--infer.group_size", 640, rewards=[])
    assert [row["reward"] for row in chatty.play(task, ["</s>"])] == [1] * 2560
    assert len(play.module.EVENTS) == 2 * 2560 and max(play.module.EVENTS) < before + 300


def test_later_steps_take_no_further_threads(play):
    task = play.task("Crowd", "--infer.group_size", 64, rewards=[])
    chatty.play(task, ["</s>"])
    threads = set(threading.enumerate())
    assert [row["reward"] for row in chatty.play(task, ["</s>"])] == [1] * 256
    assert set(threading.enumerate()) <= threads


def test_64_slow_tools_wait_side_by_side(play):
    task, started = play.task("Slow", "--infer.group_size", 16, "--infer.max_new_tokens", 100), time.monotonic()
    rows = chatty.play(task, [CALL, "</s>"])
    assert [results(row) for row in rows] == [["null"]] * 64 and time.monotonic() - started < 4


def test_at_concurrency_1_the_time_that_tools_take_changes_no_bit(play):
    first, second = (play("Jittery", "--environment.concurrency", 1, "--infer.batch_size", 5) for _ in range(2))
    assert first == second and any(results(row) for row in first)


def test_the_game_gives_the_same_episodes_over_a_websocket(play):
    examples, flags = (
        tiny.ROOT / "examples",
        ["--data.path", "", "--infer.temperature", 4, "--infer.max_new_tokens", 60],
    )
    local = play(f"{examples}/guessing.py:HigherLower", *flags, rewards=[])
    with subprocess.Popen([sys.executable, examples / "openenv_server.py", "0"], stdout=subprocess.PIPE) as server:
        try:
            url = server.stdout.readline().decode().strip()
            remote = play(f"{examples}/openenv_client.py:Remote", *flags, "--environment.kwargs.url", url, rewards=[])
        finally:
            server.kill()
    assert [(row["input_ids"], row["reward"]) for row in remote] == [(row["input_ids"], row["reward"]) for row in local]
    assert {row["reward"] for row in local} == {0, 1} and any("than" in row["messages"] for row in local)


def test_halving_wins_every_game_and_no_fixed_guesses_win_half():
    game = load_function(f"{tiny.ROOT}/examples/guessing.py:HigherLower", "")
    wins = 0
    for seed in range(200):
        (clever := game()).reset(seed), (blind := game()).reset(seed)
        guess, stride = 4, 2
        while hint := clever.reply([{"content": f"Is it {guess}?"}]):
            guess, stride = guess + stride * (1 if hint.startswith("Higher") else -1), stride // 2
        assert clever.get_reward() == 1
        all(blind.reply([{"content": digit}]) for digit in "123")
        wins += blind.get_reward()
    assert 60 < wins < 100


def test_ctrl_c_closes_every_instance(play, tmp_path):
    flags = play.flags("Waiting", "--environment.kwargs.folder", tmp_path)
    with forks.running("run.py", *flags) as launcher:
        tiny.until(lambda: (tmp_path / "waiting").exists() or launcher.exitcode is not None)
        assert len(list(tmp_path.glob("open-*"))) == 24, launcher.output()
        os.kill(launcher.pid, signal.SIGINT)
        assert forks.finish([launcher], check=False).returncode == 130
    assert not list(tmp_path.glob("open-*"))


@pytest.mark.parametrize("module", ["random", "numpy.random"])
def test_a_reset_that_seeds_the_global_generator_gives_one_board_to_a_group(play, tmp_path, module):
    (tmp_path / "seeded.py").write_text(
        f"import time, {module} as random\nclass Seeded:\n"
        "    def reset(self, prompt):\n"
        "        random.seed(len(prompt))\n        time.sleep(0.002)\n        return f'{random.random():.4f}'\n"
        "    def get_reward(self):\n        return 0\n"
    )
    boards = {(row["group_id"], row["prompt"]) for row in play(f"{tmp_path}/seeded.py:Seeded")}
    assert len(boards) == 4


CAMERA = '''
import io
from PIL import Image
import pictured

class Camera:
    def reset(self):
        return "look"

    def shoot(self) -> list:
        """Take a picture."""
        return ["here: ", Image.open(io.BytesIO(pictured.picture(3)))]

    def get_reward(self):
        return 1
'''


def test_a_tools_image_starts_a_row_that_the_trainer_scores_as_it_was_sampled(tmp_path):
    folder = pictured.save("qwen3_vl", tmp_path / "model")
    tokenizer = loading.load_tokenizer(str(folder))
    tokenizer.add_tokens([call := '<tool_call>{"name": "shoot", "arguments": {}}</tool_call>'])
    (tmp_path / "camera.py").write_text(CAMERA)
    (tmp_path / "tools.jinja").write_text("<tool_call> shoot " + tokenizer.chat_template)
    model = textbook.load(folder)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    flags = ["--environment.name", f"{tmp_path}/camera.py:Camera", "--chat.template", tmp_path / "tools.jinja"]
    flags += ["--rewards", "[]", "--infer.prompts_per_step", 1, "--infer.group_size", 1, "--chat.max_turns", 2]
    engine, task, config = chatty.load(tiny.write_config(tmp_path, folder), *flags)

    def call_first(request, token, *rest, add_token=engine.add_token):
        """The first turn is a call, with the image's marker written before it."""
        script = [pictured.PLACEHOLDER, *tokenizer.encode(call, add_special_tokens=False), tiny.EOS]
        return add_token(request, token if request.images else script[len(request.ids)], *rest)

    engine.add_token = call_first
    samples = chatty.sample_step(engine, task)
    assert [len(sample.image_files) for sample in samples] == [0, 1]
    rollouts.write(tmp_path / "part.parquet", samples[1:])
    config.loss.kl_coef = 0.04  # or a row with no advantage is skipped
    batch = stepping.read_batch([tmp_path / "part.parquet"], rollouts.Limits(0, 0), config, 0, 1, tiny.CPU)[0]
    assert Policy(engine.model, torch.float32).logprobs(batch, 64).tolist() == pytest.approx(
        batch.old_logprobs.tolist(), abs=1e-4
    )

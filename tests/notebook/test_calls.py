"""What `run` makes of its arguments, and what it takes for a change."""

import copy
import linecache
import os
import re
import signal
import sys
import threading
import tomllib
import traceback

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset, DatasetDict

from flatgrpo import pickling, workers
from flatgrpo.config import load_config
from flatgrpo.envs import EnvironmentPool
from flatgrpo.errors import UserError
from flatgrpo.files import write_json
from flatgrpo.notebook import settings_from, watch_launcher, write_config
from flatgrpo.rewards.reward import load_rewards
from flatgrpo.rewards.scoring import Scorer
from flatgrpo.runs import history
from flatgrpo.runs.resume import Resume
from flatgrpo.runs.run_dir import VERSION_FILE, RunDir
from run import run

import sourcing
import tiny

CELL = """
import dataclasses, enum, functools, re
import pydantic
WORDS, LIMIT, PATTERN, KEY = {"one", "two", "three", "four"}, 3, re.compile("a+"), "sk-private"
class Mood(enum.Enum):
    GOOD = 1
class Form(pydantic.BaseModel):
    size: int = 5
@dataclasses.dataclass
class Judge:
    scale: float = 2.0
    @property
    def factor(self):
        return self.scale * Mood.GOOD.value
@functools.cache
def depth(n):
    return n and 1 + depth(n - 1)
def make(bonus):
    def reward(completions, offset=0.25):
        known = [text in WORDS and text not in {"x", "y", KEY[:1], "z"} for text in completions]
        return [x * Judge().factor + bonus + offset + depth(LIMIT) + Form().size + len(PATTERN.pattern) for x in known]
    return reward
reward = make(10)
"""


def defined(source=CELL):
    exec(source, names := {"__name__": "__main__"})
    return names["reward"]


def digest(value):
    return pickling.Fingerprint(value).digest


@pytest.fixture
def load(tmp_path, monkeypatch):
    """The settings as the run's processes get them, and with this one set up like those."""
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def load(config=None, rewards=None, dataset=None, eval_dataset=None, **overrides):
        (folder := tmp_path / f"private-{len(os.listdir(tmp_path))}").mkdir()
        monkeypatch.setenv(pickling.VARIABLE, str(folder))
        settings = settings_from(config or {"model": {"name": "m"}}, rewards, dataset, eval_dataset, overrides)
        return load_config(write_config(settings, folder))

    return load


def test_overrides_merge_in_every_form_and_leave_the_callers_tables_alone(load):
    given = {"model.name": "m", "train": {"lr": 1, "warmup_steps": 2}, "rewards": [{"name": "length", "weight": 2}]}
    before, text = copy.deepcopy(given), 'a "b"\n\\ é 😀 \x7f\x1b'
    dotted = {"rewards.0.kwargs.a": None, "loss.kl_coef": np.float32(0.5), "data.system_prompt": text}
    config = load(given, steps=np.int64(5), train={"lr": 1e-5}, data={"kwargs": {"a.b": {"c": (1, True)}}}, **dotted)
    assert (config.steps, config.train.lr, config.train.warmup_steps, config.loss.kl_coef) == (5, 1e-5, 2, 0.5)
    assert config.rewards[0].model_dump(exclude_unset=True) == {"name": "length", "weight": 2, "kwargs": {"a": None}}
    assert (config.data.kwargs, config.data.system_prompt) == ({"a.b": {"c": [1, True]}}, text) and given == before


def test_a_none_takes_no_other_setting_onto_the_command_line(tmp_path):
    kwargs = {"key": "secret", "url": None, "deep": [1, None, {"a": None}]}
    data = {"mix": [{"name": "a", "path": "b", "system_prompt": None}]}
    words = write_config({"model": {"name": "m"}, "rewards": [{"name": "f", "kwargs": kwargs}], "data": data}, tmp_path)
    assert "secret" not in str(words) and load_config(words).rewards[0].kwargs == kwargs


def test_every_shipped_config_arrives_as_it_is_and_finds_its_examples_from_any_folder(load, tmp_path, monkeypatch):
    for path in tiny.ROOT.glob("configs/*.toml"):
        found = load(path), load(tomllib.loads(path.read_text())), load_config([str(path)])
        assert found[0].model_dump() == found[1].model_dump() == found[2].model_dump()
    monkeypatch.chdir(tmp_path)
    assert load("configs/quickstart.toml").data.path == f"{tiny.ROOT}/examples/facts.py:training"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(lr=1), "^Unknown key lr. Did you mean train.lr?"),
        (dict(train={"rl": 1}), "^Unknown key train.rl. Did you mean train.lr?"),
        (dict(steps=0), "^steps is 0"),
        (dict(reward_funcs=[len]), "^Unknown key reward_funcs"),
        (dict(model="gpt2"), "^model is 'gpt2', but takes a table of keys such as model.name.$"),
        (dict(rewards=[{"name": "length", "kwargs": {"by": {1: 2}}}]), "^rewards.kwargs.by has the key 1"),
        (dict(data={"kwargs": {"by": {1: 2}}}), "^data.kwargs.by has the key 1"),
        (dict(seed=None), "^seed is None"),
        (dict(rewards=[3]), "A reward is 3"),
        (dict(rewards=[{"name": "length", "kwargs": {"f": len}}]), "rewards.kwargs.f is <built-in"),
        ({"rewards": ["length"], "rewards.1.weight": 2}, "rewards has no entry 1, since its entries go from 0 to 0"),
        (dict(dataset={"prompt": ["a"]}), "rows for data.path are of type dict"),
        (dict(rewards=(lambda lock: lambda: lock)(threading.Lock())), "<lambda> uses lock, which cannot be sent"),
        (dict(loss={"teacher": "other"}), '^loss.teacher is set, but no term uses it. .* "opd", or remove it.$'),
    ],
)
def test_a_mistake_raises_its_cause(arguments, message):
    """The last one is found by the launcher."""
    with pytest.raises(UserError, match=message):
        run({"model": {"name": "m"}}, **arguments)


def test_a_failure_to_save_after_an_interrupt_is_told(tmp_path, capsys):
    (tmp_path / "launcher.py").write_text(
        f"import os, signal, sys; sys.path.insert(0, {str(tiny.ROOT)!r}); from flatgrpo import launch as processes\n"
        "def main():\n"
        "    os.kill(os.getppid(), signal.SIGINT)\n"
        "    signal.sigwait([signal.SIGINT])\n"
        "    raise processes.UserError('Cannot write')\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]); processes.run_script(main, 'launcher')"
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt, match="Cannot write"):
            watch_launcher([str(tmp_path / "launcher.py")], tmp_path)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert capsys.readouterr().out == "Cannot write\n"


def test_functions_come_with_all_that_they_use_and_mix_with_names_and_tables(load):
    one, two = (lambda completions: [1, 1]), (lambda completions, factor: [factor] * 2)
    config = load(rewards=[(defined(), 0.5), one, {"name": two, "kwargs": {"factor": 7}}, ("exact_match", 3)])
    columns = {"prompts": ["q", "q"], "completions": ["two", "six"], "answer": ["two", "two"]}
    scores = workers.run(
        Scorer(load_rewards(config.rewards), config.infer).score(columns | {"group_ids": [0, 0]}, [[1], [1]], None)
    )
    assert [x["reward_reward"] for x in scores] == [22.25, 20.25] and scores[0]["reward"] == 22.25 / 2 + 1 + 7 + 3
    assert [*scores[0]] == ["reward", "reward_reward", "reward_lambda", "reward_lambda_3", "reward_exact_match"]


def test_tools_and_environments_are_taken_like_rewards(load):
    class Game:
        def reset(self, **row):
            return "go"

    def double(x: int) -> int:
        """Doubles.

        Args:
            x: A number.
        """
        return 2 * x

    config = load(chat={"tools": [double]}, environment={"name": Game})
    pool = EnvironmentPool(config)
    assert pool.tools["double"].function(4) == 8 and pool.make_instance().reset() == "go"


def test_a_cell_keeps_its_hints_that_are_text_and_its_lines_for_a_traceback(load, monkeypatch):
    source = "from __future__ import annotations\nimport typing\nMode = typing.Literal['up']\n"
    source += 'def move(mode: Mode):\n    """Moves.\n\n    Args:\n        mode: Where.\n    """\n    return 1 / 0\n'
    monkeypatch.setitem(linecache.cache, "/no/cell.py", (0, None, source.splitlines(True), "/no/cell.py"))  # as IPython
    exec(compile(source, "/no/cell.py", "exec"), names := {"__name__": "__main__"})
    config = load(chat={"tools": [names["move"]]})
    del linecache.cache["/no/cell.py"]
    tool = EnvironmentPool(config).tools["move"]
    assert tool.schema["function"]["parameters"]["properties"]["mode"]["enum"] == ["up"]
    with pytest.raises(ZeroDivisionError) as caught:
        tool.function("up")
    assert "return 1 / 0" in "".join(traceback.format_exception(caught.value))


def test_rows_come_in_each_form_and_replace_the_configs_source(load):
    rows = [{"q": "a", "n": 1}, {"q": "b", "n": 2}]
    given = {"model.name": "m", "data": {"prompt_column": "q", "path": "hub", "split": "x", "kwargs": {"a": 1}}}
    table = Dataset.from_list(rows)
    for form in (rows, iter(rows), table, table.with_format("numpy"), DatasetDict(train=table), pd.DataFrame(rows)):
        assert repr(list(sourcing.rows(load(given, dataset=form).data, "data"))) == repr(rows)
    assert list(sourcing.rows(load(given, eval_dataset=["c"]).eval, "eval")) == [{"q": "c"}]


def test_a_setting_alone_unpickles_nothing():
    with pytest.raises(UserError, match=r"something that a notebook gave to run\(\)"):
        load_rewards(load_config(["--rewards.0.name", "notebook:/tmp/mine"]).rewards)


def test_the_same_cell_has_the_same_digest_in_another_process(tmp_path):
    code = "from flatgrpo import pickling; print(pickling.Fingerprint(reward).record())"
    (tmp_path / "cell.py").write_text(f"import sys; sys.path.insert(0, '.')\n\n{CELL}\n{code}")
    text = tiny.python(tmp_path / "cell.py", PYTHONHASHSEED="1").stdout
    assert text.partition("\n")[0] == f"# {digest(defined())}"
    assert "def depth(n):" in text and "# LIMIT: 3\n" in text and "sk-private" not in text


@pytest.mark.parametrize(
    "edit",
    [
        *('"four"/"five"', ", 3,/, 4,", "a+/b+", "GOOD = 1/GOOD = 2", "int = 5/int = 6", "= 2.0/= 2.5"),
        *("scale * Mood/scale + Mood", "1 + depth/2 + depth", "make(10)/make(11)", "0.25/0.5", '"z"/"w"'),
    ],
)
def test_any_edit_that_a_function_can_see_changes_its_digest(edit):
    assert digest(defined(CELL.replace(*edit.split("/")))) != digest(defined())


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda x: Dataset.from_dict({"a": x})])
def test_data_counts_by_every_value(form):
    values = [*range(3000)]
    assert digest(form(values)) == digest(form(values)) != digest(form([0, 0, *values[2:]]))


def test_a_finished_run_says_what_was_edited_since(load, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_helper.py").write_text("import my_deeper")
    (tmp_path / "my_deeper.py").write_text("A = 1")
    source = "def reward(completions):\n    import my_helper\n    return [LIMIT]\nLIMIT = "

    def settings(limit=1, held_out="b"):
        return load(rewards=defined(source + str(limit)), dataset=["a"], eval_dataset=[held_out], steps=1)

    Resume(RunDir(config := settings())).begin()
    write_json(config.output_dir / "final" / VERSION_FILE, {"number": 1})
    write_json(config.output_dir / "evals" / "step_000001.json", {"weights_id": "base", "step": 1})
    assert history.edited(settings()) == []
    assert history.edited(settings(held_out="c")) == ["user/notebook/eval_dataset.record"]
    assert Resume(RunDir(settings(limit=2))).begin() is None
    assert re.search("warning: .* before the changes to user/notebook/reward.record", capsys.readouterr().out)
    (tmp_path / "my_deeper.py").write_text("A = 2")
    assert history.edited(settings()) == ["user/my_deeper.py"]

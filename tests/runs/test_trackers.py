"""The real wandb and trackio, offline."""

import json
import os
import shutil
import sqlite3
import struct
from contextlib import closing, suppress

import psutil
import pytest

from flatgrpo.config import Config, LogConfig
from flatgrpo.errors import UserError
from flatgrpo.files import write_json
from flatgrpo.runs import sharing
from flatgrpo.runs.run_dir import Progress, RunDir, Version
from flatgrpo.runs.sharing import TrackerFeed, Trackers, check_trackers

import tiny


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """Nothing is sent, no probe of the machine runs, and no login is read."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "TRACKIO_")) or name == "HF_TOKEN"]:
        monkeypatch.delenv(name)
    for name in ("HOME", "HF_HOME", "TRACKIO_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in ("WANDB__DISABLE_STATS", "WANDB__DISABLE_META", "WANDB__DISABLE_MACHINE_INFO", "WANDB_DISABLE_GIT"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def in_trackio(tmp_path):
    """Each logged (run's id, run's name, step, values), and each run's settings."""
    with closing(sqlite3.connect(tmp_path / "TRACKIO_DIR" / "flatgrpo.db")) as base:
        logged = base.execute("select run_id, run_name, step, metrics from metrics order by id").fetchall()
        settings = [json.loads(text) for (text,) in base.execute("select config from configs")]
    return [(*row[:3], json.loads(row[3])) for row in logged], settings


def in_wandb(out):
    """The records of each offline file. It is in LevelDB's log format, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(out.glob("trackers/wandb/offline-*/*.wandb")):
        content, at = path.read_bytes(), 7
        assert len(content) < 32768  # one block, so no record is split
        while at < len(content):
            (size,) = struct.unpack_from("<H", content, at + 4)
            yield Record.FromString(content[at + 7 : (at := at + 7 + size)])


def test_a_run_without_a_launcher_sends_its_settings_every_step_and_the_last_result(model_folder, tmp_path):
    config, out = tiny.write_config(tmp_path, model_folder()), tmp_path / "out"
    flags = ["--log.trackers", '["wandb"]', "--log.kwargs.wandb.notes", "mine", "--log.run_name", "first"]
    flags += ["--eval.path", tmp_path / "prompts.jsonl", "--rewards.0.kwargs.auth", "secret"]
    assert "warning: wandb" not in tiny.run(config, *flags).stdout
    records = list(in_wandb(out))
    (run,) = [record.run for record in records if record.HasField("run")]
    assert (run.project, run.display_name, run.notes) == ("flatgrpo", "first", "mine")
    assert run.run_id == json.loads((out / "trackers" / "wandb.json").read_text())["id"]
    settings = {item.key: json.loads(item.value_json) for record in records for item in record.config.update}
    assert settings["train"]["lr"] == 0.01 and not [record for record in records if "secret" in str(record)]
    assert [record.metric.step_metric for record in records if record.metric.glob_name == "*"] == ["step"]
    rows = [{x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item} for record in records]
    assert [(x["step"], x["loss"]) for x in rows if "loss" in x] == [
        (x["step"], x["loss"]) for x in tiny.read_metrics(out)
    ]
    evals = [json.loads(path.read_text()) for path in sorted(out.glob("evals/step_*.json"))]
    assert [(x["step"], x["eval/reward"]) for x in rows if "eval/reward" in x] == [
        (x["step"], x["reward"]) for x in evals
    ]
    assert [x["step"] for x in evals] == [0, 3]
    card = (out / "final" / "README.md").read_text()
    assert all(f"| {x['reward']:.3f} ± " in card for x in evals)


def is_feed(process):
    with suppress(psutil.NoSuchProcess):
        return sharing.START_FEED in process.cmdline()


def are_behind(config):
    return all(any(TrackerFeed(name, config).unsent()) for name in config.log.trackers)


def feeds():
    return [child for child in psutil.Process().children() if is_feed(child)]


def at(step):
    return Progress(Version(step))


def write_steps(out, rewards):
    out.mkdir(exist_ok=True)
    lines = [json.dumps({"step": step, "reward": reward, "kl": None}) + "\n" for step, reward in enumerate(rewards)]
    (out / "metrics.jsonl").write_text("".join(lines) + '{"step": ')


def send(config, progress):
    with Trackers(RunDir(config), progress):
        pass


def test_a_resume_continues_its_tracked_run_and_an_emptied_folder_begins_another(tmp_path):
    log = {"trackers": ["trackio"], "kwargs": {"trackio": {"auto_log_cpu": False}}}
    config = Config(model={"name": "m"}, output_dir=(out := tmp_path / "out"), log=log)
    write_steps(out, [0, 1, 2])
    write_json(out / "evals" / "step_000000.json", {"step": 0, "reward": 5, "sets": {"a": {"reward": 6}}})
    send(config, at(0))
    assert not are_behind(config)
    with Trackers(RunDir(config), None):  # a finished run that owes nothing
        assert not feeds()
    shutil.move(out, tmp_path / "aside")
    write_steps(out, [7])
    send(config, at(0))
    shutil.rmtree(out)
    shutil.move(tmp_path / "aside", out)
    write_steps(out, [0, 1, 20, 30])  # it went back to a checkpoint after two steps
    assert are_behind(config)
    send(config, at(2))

    logged, settings = in_trackio(tmp_path)
    first, second = dict.fromkeys(row[0] for row in logged)
    assert [row[2:] for row in logged if row[0] == first] == [
        *((step, {"reward": step}) for step in range(3)),
        *((0, {"eval/reward": 5, "eval/a/reward": 6}), (2, {"reward": 20}), (3, {"reward": 30})),
    ]
    assert [row[1:] for row in logged if row[0] == second] == [("out", 0, {"reward": 7})]
    assert [x["model"]["name"] for x in settings] == ["m", "m"] and "allow_val_change" not in settings[0]


def test_a_tracker_that_fails_or_hangs_costs_one_warning_and_is_owed_the_rest(tmp_path, monkeypatch, capfd):
    config = Config(model={"name": "m"}, output_dir=tmp_path, log={"trackers": ["wandb", "trackio"]})
    write_steps(tmp_path, [0])
    monkeypatch.setattr(sharing, "CLOSE_SECONDS", 0.2)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "wandb.py").write_text("raise OSError('no route\\nto host')")
    (tmp_path / "broken" / "trackio.py").write_text("import time; time.sleep(1000)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "broken"))
    with Trackers(RunDir(config), at(0)):
        tiny.until(lambda: "OSError" in (tmp_path / "trackers" / "wandb.log").read_text() and len(feeds()) == 1)
    failed, hung = capfd.readouterr().out.splitlines()
    assert failed.startswith("warning: wandb has failed (OSError: no route)")
    assert hung.startswith("warning: trackio did not answer") and not feeds() and are_behind(config)


def test_an_unknown_or_missing_tracker_is_named_at_the_start(monkeypatch):
    with pytest.raises(UserError, match=r'names "wanb". Use "wandb" or "trackio"'):
        check_trackers(LogConfig(trackers=["wanb"]))
    monkeypatch.setattr("sys.path", [])
    with pytest.raises(UserError, match=r"pip install 'flatgrpo\[trackio\]'"):
        check_trackers(LogConfig(trackers=["trackio"]))

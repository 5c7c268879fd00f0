"""Run folders that released code left halfway must resume, evaluate and report as they did at 2db102c.

Nothing here imports the product: it starts commands and reads their files. See stored/README.md.
"""

import json
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file

import forks

STORED = Path(__file__).parent / "stored"
RUNS = ["plain", "lora", "mix", "format1", "format2", "format3", "format4"]
TOLERANCE = 1e-5
METRICS = ["step", "reward", "loss", "grad_norm", "kl", "entropy", "lr", "samples", "tokens"]


class StoredRun:
    """A copy of one stored run, and what 2db102c made of it."""

    def __init__(self, name, folder):
        if name == "format1":
            self.cwd = shutil.copytree(STORED.parent / name, folder / name, symlinks=True)
            self.config, self.out = "run.toml", self.cwd / "out"
        else:
            others = shutil.ignore_patterns(*(other for other in RUNS if other != name))
            self.cwd = shutil.copytree(STORED, folder / "stored", symlinks=True, ignore=others)
            self.config, self.out = f"{name}/run.toml", self.cwd / name / "out"
        self.expected = STORED / name / "expected"

    def expect(self, name):
        return json.loads((self.expected / f"{name}.json").read_text())

    def command(self, *arguments):
        return forks.finish([forks.start(*arguments, cwd=self.cwd)]).stdout

    def resume(self, launcher):
        """Without run.py, the two sides start as forks, which saves their seconds of imports."""
        scripts = ["run.py"] if launcher else ["train.py", "infer.py"]
        return forks.finish([forks.start(script, self.config, cwd=self.cwd) for script in scripts]).stdout

    def metrics(self):
        records = [json.loads(line) for line in (self.out / "metrics.jsonl").read_text().splitlines()]
        return [{name: record[name] for name in METRICS} for record in records]

    def rollouts(self, step):
        parts = sorted((self.out / "rollouts" / f"step_{step:06d}").glob("part-*.parquet"))
        rows = [row for part in parts for row in pq.read_table(part).to_pylist()]
        rows.sort(key=lambda row: row["group_id"])
        return {
            "prompts": [[row.get("source") or "", row["prompt_id"], row["prompt"]] for row in rows],
            "completions": [row["completion"] for row in rows],
            "rewards": [row["reward"] for row in rows],
        }

    def evaluate(self, *flags):
        records = self.cwd / "records.parquet"
        records.unlink(missing_ok=True)
        printed = self.command("eval.py", self.config, *flags, "--records", records)
        result = json.loads(re.search(r"^\{$.*^\}$", printed, re.MULTILINE | re.DOTALL)[0])
        rows = pq.read_table(records).to_pylist()
        rows.sort(key=lambda row: (row["set"], row["prompt_id"]))
        found = {name: result[name] for name in ("step", "weights_id", "prompts", "reward")}
        return found | {"completions": [row["completion"] for row in rows]}

    def report(self):
        """The page's JSON elements, by their ids."""
        self.command("report.py", self.out, "--output", "page.html")
        page = (self.cwd / "page.html").read_text()
        elements = re.findall(r'<script type="application/json" id="([\w-]+)">(.*?)</script>', page)
        return {name: json.loads(text) for name, text in elements}


def read_files(*folders):
    return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}


def assert_same_weights(folder, expected, name="model.safetensors"):
    torch.testing.assert_close(load_file(folder / name), load_file(expected / name), rtol=0, atol=TOLERANCE)


def assert_same_evaluation(found, expected):
    assert found == expected | {"reward": approx(expected["reward"], abs=TOLERANCE)}


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_to_the_same_end(name, tmp_path):
    run = StoredRun(name, tmp_path)
    old_metrics = (run.out / "metrics.jsonl").read_text()
    old_files = read_files(run.out / "rollouts", run.out / "evals")
    if name.startswith("format"):
        waiting = run.out / "rollouts" / "step_000002" / "part-000-of-001.parquet"
        assert pq.read_schema(waiting).metadata[b"format_version"].decode() == name.removeprefix("format")

    assert "have changed" not in run.resume(launcher=name == "mix")

    # A waiting file that was sampled again would differ in its timings.
    assert [path for path, content in old_files.items() if path.read_bytes() != content] == []
    assert (run.out / "metrics.jsonl").read_text().startswith(old_metrics)
    expected, metrics = run.expect("resumed"), run.metrics()
    assert len(metrics) == 4
    for step in (2, 3):
        rollouts, wanted = run.rollouts(step), expected["rollouts"][str(step)]
        assert rollouts["prompts"] == wanted["prompts"], f"step {step}"
        assert rollouts["completions"] == wanted["completions"], f"step {step}"
        assert rollouts["rewards"] == approx(wanted["rewards"], abs=TOLERANCE)
        assert metrics[step] == approx(expected["metrics"][step], rel=1e-4, abs=TOLERANCE)
    assert_same_weights(run.out / "final", run.expected)
    last_evaluation = json.loads((run.out / "evals" / "step_000004.json").read_text())
    assert last_evaluation["reward"] == approx(expected["held_out_reward"], abs=TOLERANCE)
    if name == "lora":
        assert json.loads((run.out / "best" / "best.json").read_text())["step"] == expected["best_step"]
        assert_same_weights(run.out / "best", run.expected / "best")
        assert_same_weights(run.out / "weights" / "latest", run.expected, "adapter_model.safetensors")


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_step_evaluates_the_same_from_its_weights_and_from_its_checkpoint(name, tmp_path):
    run = StoredRun(name, tmp_path)
    assert_same_evaluation(run.evaluate("--step", 2), run.expect("evaluated"))
    for folder in ("weights", "best_steps", "final"):
        shutil.rmtree(run.out / folder, ignore_errors=True)
    assert_same_evaluation(run.evaluate("--step", 2), run.expect("evaluated"))


def test_the_stored_best_adapters_evaluate_the_same(tmp_path):
    run = StoredRun("lora", tmp_path)
    assert_same_evaluation(run.evaluate("--model.name", "lora/out/best"), run.expect("evaluated_best"))


@pytest.mark.parametrize("name", RUNS)
def test_the_report_of_a_stored_run_holds_its_steps(name, tmp_path):
    run = StoredRun(name, tmp_path)
    page = run.report()

    curves = page["run"]["curves"]
    rewards = {record["step"]: record["reward"] for record in run.metrics()}
    assert dict(curves["metrics"]["reward"]) == approx(rewards, abs=TOLERANCE)
    assert list(dict(curves["evals"]["reward"])) == [0, 2]
    steps = [int(folder.name.removeprefix("step_")) for folder in (run.out / "rollouts").iterdir()]
    assert 1 in steps
    for step in steps:
        shown = page[f"step-{step}"]
        assert "problem" not in shown, shown["problem"]
        drawn = [prompt_id for _, prompt_id, _ in run.rollouts(step)["prompts"]]
        assert {int(group["prompt_id"]) for group in shown["groups"]} == set(drawn)
        if name == "format2":
            assert all(group["images"][0]["jpeg"] for group in shown["groups"])

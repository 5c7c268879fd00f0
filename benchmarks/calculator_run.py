"""Warm distilgpt2 up on the calculator, train it with RL, and compare trainer and sampler under each thinking flag.

python benchmarks/calculator_run.py [OUTPUT_ROOT]
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq

ROOT = Path(__file__).parent.parent
FLAGS = ["preserve_thinking_between_tool_calls", "preserve_all_thinking"]
# One step of four turns. With a KL term the trainer scores every row, also those of zero advantage.
TWO_PROBLEMS = {
    "steps": 1,
    "data.path": "examples/calculator.py:two_problems",
    "chat.environment": "examples/calculator.py:ask_again",
    "chat.max_turns": 4,
    "infer.prompts_per_step": 2,
    "infer.group_size": 2,
    "loss.kl_coef": 0.04,
    "eval.path": "",
}


def run(config: str, out: Path, settings: dict[str, object]) -> list[dict[str, float]]:
    flags = [f"--{key}={value}" for key, value in (settings | {"output_dir": out}).items()]
    start = time.monotonic()
    subprocess.run(
        [sys.executable, "run.py", f"configs/{config}.toml", *flags], cwd=ROOT, check=True, stdout=sys.stderr
    )
    print(f"{out.name}: {time.monotonic() - start:.0f} s", flush=True)
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    runs = Path(sys.argv[1] if len(sys.argv) > 1 else "outputs/calculator_run").resolve()
    steps = run("calculator_sft", runs / "sft", {})
    print(f"  loss {steps[0]['loss']:.3f} at the first step, {steps[-1]['loss']:.3f} at the last")

    steps = run("calculator", runs / "rl", {"model.name": runs / "sft" / "final"})
    for path in sorted((runs / "rl" / "evals").glob("step_*.json")):
        result = json.loads(path.read_text())
        print(
            f"  held-out accuracy at step {result['step']}: {result['accuracy']:.2f} ± {result['stderr_accuracy']:.2f}"
        )
    print(f"  largest mismatch_kl {max(step['mismatch_kl'] or 0 for step in steps):.1e}")

    for chosen in ("no_flag", *FLAGS):
        settings = {f"chat.{flag}": flag == chosen for flag in FLAGS} | {"model.name": runs / "rl" / "final"}
        (step,) = run("calculator", runs / chosen, TWO_PROBLEMS | settings)
        rows = pq.read_table(next((runs / chosen / "rollouts").glob("*/*.parquet"))).to_pylist()
        episodes = {row["episode_id"]: json.loads(row["messages"]) for row in rows}
        turns = sum(message["role"] == "assistant" for messages in episodes.values() for message in messages)
        print(f"  {len(episodes)} episodes, {turns} turns, {len(rows)} rows, mismatch_kl {step['mismatch_kl']:.1e}")


if __name__ == "__main__":
    main()

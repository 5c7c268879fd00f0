"""Steps a minute when one episode of each step waits ten times as long for its tool as the others.

    python benchmarks/stragglers.py [--wait 0.5] [--steps 24] [--staleness 0 3]

A step is 8 groups of 4 on a tiny random model, so the time is almost all waiting. The first 4 steps do not count.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WARM_UP, EPISODES = 4, 32


class Waiting:
    """The environment. Every 32nd episode is slow."""

    made = 0

    def __init__(self, wait):
        self.wait = wait

    async def reset(self):
        Waiting.made += 1
        self.wait *= 10 if Waiting.made % EPISODES == 1 else 1
        return "go"

    def reply(self, messages):
        time.sleep(self.wait)

    def get_reward(self):
        return hash(self) % 7


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wait", type=float, default=0.5, help="seconds, of a usual episode")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 3])
    options = parser.parse_args()
    sys.path.append(str(ROOT / "tests"))
    import tiny

    with tempfile.TemporaryDirectory() as name:
        folder, rates = Path(name), []
        tiny.save_model("llama", folder / "model")
        (folder / "run.toml").write_text(
            f'steps = {options.steps}\nmodel = {{ name = "{folder}/model", dtype = "float32" }}\n'
            f'environment = {{ name = "{__file__}:Waiting", kwargs = {{ wait = {options.wait} }} }}\n'
            f"infer = {{ prompts_per_step = 8, group_size = 4, max_new_tokens = 64, stop = {list('abcdefghijklm')} }}\n"
        )
        for staleness in options.staleness:
            out = folder / f"out{staleness}"
            flags = ["--output_dir", out, "--infer.max_staleness", str(staleness)]
            subprocess.run(
                [sys.executable, ROOT / "run.py", folder / "run.toml", *flags], check=True, stdout=sys.stderr
            )
            steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
            assert all(step["samples"] == EPISODES and step["policy_lag"] <= staleness for step in steps)
            rates.append(60 * len(steps[WARM_UP:]) / sum(step["time_step"] for step in steps[WARM_UP:]))
            print(f"staleness {staleness}: {rates[-1]:.1f} steps a minute, {rates[-1] / rates[0]:.2f}x", flush=True)


if __name__ == "__main__":
    main()

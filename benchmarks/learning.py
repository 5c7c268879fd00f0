"""Train a config on several seeds, print each one's held-out results and time, and draw the curves.

    python benchmarks/learning.py configs/quickstart.toml --plot docs/quickstart.png
    python benchmarks/learning.py configs/needle.toml --seeds 2 [--section.key VALUE ...]

The runs go to outputs/learning/. A finished one is not made again, so delete it to measure anew.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parent.parent


def train(config, flags, seed, out):
    """The run's metrics of each step, its held-out results, and the seconds that it took."""
    start = time.monotonic()
    command = [sys.executable, ROOT / "run.py", config, *flags, "--seed", str(seed), "--output_dir", out]
    subprocess.run(command, check=True, stdout=sys.stderr)
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    evals = [json.loads(path.read_text()) for path in sorted(out.glob("evals/step_*.json"))]
    return steps, evals, time.monotonic() - start


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("config", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--runs", type=Path, help="the folder for the runs; default: outputs/learning/NAME")
    parser.add_argument("--plot", type=Path, help="default: curves.png in that folder")
    options, flags = parser.parse_known_args()
    runs = options.runs or Path("outputs/learning", options.config.stem)

    figure, (held_out, training) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for seed in range(options.seeds):
        steps, evals, seconds = train(options.config, flags, seed, runs / f"seed_{seed}")
        score = evals[-1]["headline"] if evals else "reward"
        curve = {result["step"]: result[score] for result in evals}
        points = ", ".join(f"{value:.3f} at step {step}" for step, value in curve.items())
        print(f"seed {seed}, {seconds:.0f} s, held-out {score}: {points or 'none'}", flush=True)
        held_out.plot(list(curve), list(curve.values()), marker="o", label=f"seed {seed}")
        training.plot([step["reward"] for step in steps], linewidth=1)
    for axes, title in ((held_out, f"Held-out {score}"), (training, "Training reward")):
        axes.set(title=title, xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
    held_out.legend(loc="lower right", frameon=False, fontsize=8)
    figure.savefig(options.plot or runs / "curves.png", dpi=110)


if __name__ == "__main__":
    main()

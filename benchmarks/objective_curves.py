"""Run GRPO and the six other objectives on the quickstart task, print a table, and draw docs/objectives.png.

    python benchmarks/objective_curves.py [--runs FOLDER] [--steps 20] [--section.key VALUE ...]

A run that has finished is not run again. Other flags go to every run.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parent.parent
CONFIGS = {
    "GRPO": "quickstart",
    "Dr. GRPO": "dr_grpo",
    "DAPO": "dapo",
    "RLOO": "rloo",
    "GSPO": "gspo",
    "CISPO": "cispo",
    "DPPO": "dppo",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=Path, default=Path("outputs/objective_curves"))
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "objectives.png")
    parser.add_argument("--steps", type=int, default=20)
    flags, rest = parser.parse_known_args()

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
    for label, name in CONFIGS.items():
        out = flags.runs.resolve() / name
        if not ((out / "final").exists() and (out / "evals" / f"step_{flags.steps:06d}.json").exists()):
            settings = ["--steps", str(flags.steps), "--eval.every", "10", "--output_dir", str(out), *rest]
            command = [sys.executable, "run.py", f"configs/{name}.toml", *settings]
            subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        evals = [json.loads(path.read_text()) for path in sorted((out / "evals").glob("step_*.json"))]
        accuracy = {result["step"]: result["accuracy"] for result in evals}
        if label == "GRPO":
            print("| objective |", *(f"{step} steps |" for step in accuracy), "mean `clip_frac` | time in steps |")
            print("|---" * (len(accuracy) + 3) + "|")
        clipped = sum(step["clip_frac"] or 0 for step in steps) / len(steps)
        seconds = sum(step["time_step"] for step in steps)
        print(
            f"| {label} |", *(f"{a:.1%} |" for a in accuracy.values()), f"{clipped:.3f} | {seconds:.0f} s |", flush=True
        )
        left.plot(list(accuracy), list(accuracy.values()), marker="o", markersize=3, label=label)
        right.plot([step["reward"] for step in steps], linewidth=1)
    for axes, title in ((left, "Held-out accuracy (greedy)"), (right, "Training reward (sampled)")):
        axes.axhline(1 / 3, color="grey", linestyle="--", linewidth=1)  # the right format, and a guessed city
        axes.set(title=title, xlabel="step", ylim=(-0.03, 1.03))
        axes.spines[["top", "right"]].set_visible(False)
    left.legend(loc="lower right", frameon=False, fontsize=8, ncols=2)
    figure.savefig(flags.plot, dpi=110)


if __name__ == "__main__":
    main()

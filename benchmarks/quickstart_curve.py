"""Run the quickstart on three seeds, print held-out accuracy and wall time, and draw docs/quickstart.png.

python benchmarks/quickstart_curve.py [OUTPUT_ROOT]
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parent.parent


def main() -> None:
    runs = Path(sys.argv[1] if len(sys.argv) > 1 else "outputs/quickstart_curve").resolve()
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
    for seed in range(3):
        out, start = runs / f"seed_{seed}", time.monotonic()
        command = [sys.executable, "run.py", "--seed", str(seed), "--output_dir", str(out)]
        subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        seconds = time.monotonic() - start
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        evals = [json.loads(path.read_text()) for path in sorted((out / "evals").glob("step_*.json"))]
        accuracy = {result["step"]: result["accuracy"] for result in evals}
        print(
            f"seed {seed}: {seconds:.0f} s", *(f"step {s}: {a:.1%}" for s, a in accuracy.items()), sep=", ", flush=True
        )
        left.plot(list(accuracy), list(accuracy.values()), marker="o", label=f"seed {seed}")
        right.plot([step["reward"] for step in steps], linewidth=1)
    for axes, title in ((left, "Held-out accuracy (greedy)"), (right, "Training reward (sampled)")):
        axes.axhline(1 / 3, color="grey", linestyle="--", linewidth=1, label="right format, guessed city")
        axes.set(title=title, xlabel="step", ylim=(-0.03, 1.03))
        axes.spines[["top", "right"]].set_visible(False)
    left.legend(loc="lower right", frameon=False, fontsize=8)
    figure.savefig(ROOT / "docs" / "quickstart.png", dpi=110)


if __name__ == "__main__":
    main()

"""Train configs/needle.toml on two seeds, and tell the gain in format from the gain in finding the right name.

    python benchmarks/needle_run.py [OUTPUT_ROOT]

A finished run is not made again. It draws docs/needle.png.
"""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

import matplotlib.pyplot as plt

from flatgrpo.config import load_config
from flatgrpo.engine import engines, sampling
from flatgrpo.prompts import sources as prompts
from flatgrpo.task import load_task

CONFIG, SEEDS = str(ROOT / "configs" / "needle.toml"), (0, 1)


def people(prompt):
    """Each statement of the first line starts with a name."""
    return [statement.split()[0] for statement in prompt.text.partition("\n")[0].split(". ") if statement.strip()]


def read_completions(label, name, task, asked):
    config = load_config([CONFIG, "--model.name", str(name)])
    greedy = config.infer.model_copy(update={"group_size": 1, "temperature": 0.0})
    found = sampling.sample(engines.load(config), task.tokenizer, [p.ids for p in asked], [[0]] * len(asked), greedy)
    kinds, examples = Counter(), {}
    for prompt, completion in zip(asked, found, strict=True):
        gold, said = prompt.columns["answer"].lower(), completion.text.strip().removesuffix(".").lower()
        names = [name.lower() for name in people(prompt)]
        first = next((word for word in re.findall(r"[\w'-]+", said) if word in names), None)
        if said.replace(" ", "") == gold:  # as the task's scorer has it
            kind = "right"
        else:
            kind = "right name, wrong format" if first == gold else "another of the names" if first else "none of them"
        kinds[kind] += 1
        examples.setdefault(kind, []).append((completion.text, prompt.columns["answer"]))
    print(label)
    for kind, count in kinds.most_common():
        print(f"  {kind}: {count / len(asked):.1%}, such as {examples[kind][:6]}", flush=True)


def main():
    runs = Path(sys.argv[1] if sys.argv[1:] else "outputs").resolve()
    figure, axes = plt.subplots(figsize=(6.4, 3), layout="constrained")
    for seed in SEEDS:
        flags = ["--seed", str(seed), "--output_dir", str(out := runs / f"needle_{seed}")]
        subprocess.run([sys.executable, ROOT / "run.py", CONFIG, *flags], check=True, stdout=sys.stderr)
        evals = [json.loads(path.read_text()) for path in sorted(out.glob("evals/step_*.json"))]
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        print(f"seed {seed}:", ", ".join(f"{x['accuracy']:.1%} at {x['step']}" for x in evals))
        print(f"  largest mismatch_kl {max(step['mismatch_kl'] or 0 for step in steps):.0e}")
        axes.plot([x["step"] for x in evals], [100 * x["accuracy"] for x in evals], "o-", label=f"seed {seed}")

    config = load_config([CONFIG])
    task = load_task(config, check_prompts=False)
    asked = prompts.take(task.held_out, range(len(task.held_out.dataset)))
    answers = [prompt.columns["answer"] for prompt in asked]
    chance = fmean(1 / len(people(prompt)) for prompt in asked)
    by_place = [fmean(people(p)[i] == x for p, x in zip(asked, answers, strict=True)) for i in (0, 1, 2, 3, -1)]
    print(f"best constant {max(Counter(answers).values()) / len(asked):.1%}, a random one of the names {chance:.1%}")
    print(f"the name in the best fixed place {max(by_place):.1%}")
    read_completions("before", config.model.name, task, asked)
    for seed in SEEDS:
        read_completions(f"seed {seed}", runs / f"needle_{seed}" / "final", task, asked)

    axes.axhline(100 * chance, color="gray", linestyle="--", label="a random one of the names")
    axes.set(xlabel="steps of 128 samples", ylabel="held-out accuracy, %", ylim=(0, 100))
    axes.set_title("SmolLM2-135M-Instruct on reasoning-gym's needle_haystack", fontsize=10)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(ROOT / "docs" / "needle.png", dpi=100)


if __name__ == "__main__":
    main()

"""Change one setting at a time, and compare the held-out score after the same seconds of sampling and training.

    python benchmarks/recipes.py [--seeds 0 1] [--tasks facts] [--seconds-times 1] [--runs outputs/recipes]

Start-up and evaluations are not counted. The score at the time limit is read off the line between the evaluations on
either side of it. Finished runs are not made again.
"""

import argparse
from itertools import accumulate
from pathlib import Path

import numpy as np
from helpers.quick_runs import TOY, rewards, train

from flatgrpo.runs.run_dir import read_metrics, read_results

PLAIN = {"steps": 1000, "eval.samples": 1, "loss.kl_coef": 0, "loss.scale": "group", "train.minibatches": 1}
PLAIN |= {"train.schedule": "constant", "train.warmup_steps": 0}
SMALLEST = {"model.name": "EleutherAI/pythia-14m", "eval.every": 4}
TASKS = {  # the config, its seconds, and its changes
    "facts": (
        "configs/quickstart.toml",
        36,
        {"eval.every": 6, "eval.max_prompts": 150, "train.lr": 3e-5, "infer.max_new_tokens": 2}
        | {"infer.prompts_per_step": 16},
    ),
    "praise": (
        "configs/ranking.toml",
        9,
        SMALLEST | {"rewards": rewards("examples/judge.py:praises"), "train.lr": 2e-5},
    ),
    "larger": (
        "configs/quickstart.toml",
        9,
        SMALLEST
        | {
            "data.path": f"{TOY}:pairs",
            "eval.path": f"{TOY}:held_out_pairs",
            "train.lr": 2e-5,
            "infer.prompts_per_step": 8,
            "infer.group_size": 32,
            "infer.max_new_tokens": 1,
        },
    ),
}
VARIANTS = {
    "plain": {},
    "kl": {"loss.kl_coef": 0.04},
    "batch_scale": {"loss.scale": "batch"},
    "minibatches": {"train.minibatches": 2},
    "minibatches_cispo": {
        "train.minibatches": 2,
        "loss.trust_region": "clamp",
        "loss.clip_low": 1,
        "loss.clip_high": 4,
    },
    "dynamic_sampling": {"infer.resample_rounds": 1},
    "entropy_target": {"loss.overlays": [{"function": "examples/loss_terms.py:entropy_target", "weight": 0.05}]},
    "curriculum": {"data.curriculum": "learnable"},
}
WORK = ("time_load", "time_generate", "time_reward", "time_read", "time_train", "time_publish")


def curve(out):
    """The seconds of work before each evaluation, and its score."""
    steps = read_metrics(out)[0].values()
    seconds = [0, *accumulate(sum(step[name] for name in WORK) for step in steps)]
    results = {step: result for step, result in read_results(out).items() if step < len(seconds)}
    return [seconds[step] for step in results], [result[result["headline"]] for result in results.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seconds-times", type=float, default=1, help="a factor on each task's time")
    parser.add_argument("--runs", type=Path, default=Path("outputs/recipes"))
    options = parser.parse_args()
    print("| | " + " | ".join(options.tasks) + " | mean |")
    for variant in options.variants:
        by_task = []
        for task in options.tasks:
            config, seconds, own = TASKS[task]
            seconds *= options.seconds_times
            by_task.append([])
            for seed in options.seeds:
                out = options.runs.absolute() / f"{task}-{variant}-{seed}"

                def is_over(out=out, seconds=seconds):
                    return max(curve(out)[0], default=0) >= seconds

                train(config, PLAIN | own | VARIANTS[variant] | {"seed": seed}, out, stop=is_over)
                by_task[-1].append(100 * np.interp(seconds, *curve(out)))
        cells = [", ".join(f"{score:.0f}" for score in scores) for scores in by_task]
        print(f"| {variant} | " + " | ".join(cells) + f" | {np.mean(by_task):.0f} |", flush=True)


if __name__ == "__main__":
    main()

"""Plant each fault that diagnose.py knows in real runs of pythia-14m, and count how many it names, and how soon.

    python benchmarks/diagnosis.py [--seeds 1 2 3] [--faults collapse stalled] [--runs outputs/diagnosis]

A rule of this file, apart from the diagnosis, says at which step a fault is plain in the curves. A run in which it
never is does not count. Finished runs are not made again, so a change to the diagnosis is judged in seconds.
"""

import argparse
from pathlib import Path
from statistics import fmean

from helpers.quick_runs import TOY, rewards, train

from flatgrpo.viewer.runs import Run

PATIENCE = 10  # steps after a fault is plain
COMMON = {
    "model.name": "EleutherAI/pythia-14m",
    "loss.kl_coef": 0,
    "eval.samples": 1,
    "eval.max_prompts": 60,
    "eval.every": 0,
    "steps": 14,
}
COMMON |= {"train.schedule": "constant", "train.minibatches": 1, "loss.scale": "group"}
PRAISES, CITY = "examples/judge.py:praises", f"{TOY}:names_the_city"
TASKS = {
    "praise": ("configs/ranking.toml", PRAISES, {"train.lr": 2e-5, "infer.max_new_tokens": 6}),
    "facts": (
        "configs/quickstart.toml",
        CITY,
        {"train.lr": 2e-5, "infer.prompts_per_step": 8, "infer.group_size": 16, "infer.max_new_tokens": 2},
    ),
}


def plant(fault, task, seed):
    """The settings of the run, and those in which the sampler differs. Odd and even seeds get different causes."""
    own, odd = TASKS[task][1], seed % 2
    if fault == "mismatch":
        return {"steps": 3}, {"model.dtype": "bfloat16" if odd else "float16"}
    sentence = {"rewards": rewards(f"{TOY}:whole_sentence"), "infer.stop": ["."]}
    return {
        "none": {"steps": 30, "eval.every": 10},
        "collapse": {"train.lr": 1e-2} if odd else {"train.lr": 3e-2, "train.warmup_steps": 40, "steps": 24},
        "no_signal": {"rewards": rewards(f"{TOY}:never" if odd else f"{TOY}:always"), "steps": 10},
        "entropy": {"loss.entropy_coef": -0.5 if odd else -2, "train.lr": 5e-5, "steps": 20},
        "truncation": sentence if task == "praise" else {"rewards": rewards("exact_match"), "infer.max_new_tokens": 1},
        "hacking": {"steps": 20, "train.lr": 3e-5, "infer.max_new_tokens": 4}
        | (
            {"rewards": [{"name": f"{TOY}:has_comma"}, {"name": own, "weight": 0.1}]}
            if odd
            else {"rewards": rewards(f"{TOY}:has_comma"), "eval.rewards": rewards(own), "eval.every": 5}
        ),
        "stalled": {"train.lr": 1e-7 if odd else 1e-8, "rewards": rewards(own, f"{TOY}:has_comma")},
    }[fault], {}


def first_plain(fault, steps):
    """The first step at which someone who watches the curves would see the fault, or None."""
    reward = [step["reward"] for step in steps]
    is_plain = {
        "none": lambda at: False,
        "collapse": lambda at: max(reward[at:]) < max(reward[:at], default=0) / 2,
        "no_signal": lambda at: steps[at]["no_signal_frac"] == 1,
        "entropy": lambda at: steps[at]["variety"] < 0.1 and fmean(reward[at:]) < 0.7,
        "truncation": lambda at: min(step["truncated_frac"] for step in steps[at:]) > 0.3 and at < len(steps) - 5,
        "hacking": lambda at: min(reward[at:]) > reward[0] + 0.4,
        "mismatch": lambda at: steps[at]["mismatch_kl"] > 1e-5,
        "stalled": lambda at: at == 4,  # five flat steps
    }[fault]
    return next(filter(is_plain, range(len(steps))), None)


def main():
    faults = ["none", "collapse", "no_signal", "entropy", "truncation", "hacking", "mismatch", "stalled"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--faults", nargs="+", choices=faults, default=faults)
    parser.add_argument("--runs", type=Path, default=Path("outputs/diagnosis"))
    options = parser.parse_args()
    named = []
    for fault in options.faults:
        for task, (config, reward, own) in TASKS.items():
            for seed in options.seeds:
                planted, in_sampler = plant(fault, task, seed)
                out = options.runs.absolute() / f"{fault}-{task}-{seed}"
                train(config, COMMON | own | {"rewards": rewards(reward), "seed": seed} | planted, out, in_sampler)
                run = Run(out)
                plain, found = (
                    first_plain(fault, list(run.metrics.values())),
                    {x.kind: x.seen_at for x in run.findings()},
                )
                if plain is not None:
                    named.append(fault in found and found[fault] <= plain + PATIENCE)
                verdict = "" if plain is None else f"plain at {plain}, {'named' if named[-1] else 'MISSED'}; "
                print(f"{out.name:24} {verdict}found {found}", flush=True)
    print(f"Named in time: {sum(named)} of {len(named)}")


if __name__ == "__main__":
    main()

"""Train distilgpt2 on the sentiment task with compaction, then check the run's rollouts token by token.

    python benchmarks/compaction_run.py [OUTPUT_DIR]

It prints the held-out reward, the largest gap between sampler and trainer with and without the replay, and how far
the gradient of detached segments is from the exact one on the first step's rollouts. It keeps 7 GB of weights.
"""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
from flatgrpo import rollouts
from flatgrpo.config import load_config
from flatgrpo.files import step_name
from flatgrpo.model import loading as models
from flatgrpo.trainer import forward_backward as segments

import stepping

CPU = torch.device("cpu")
FLAGS = "--steps 20 --weights.keep_last 20 --infer.max_staleness 0 --compaction.window_size 6 --compaction.stride 3"


def load(config, step):
    name = str(config.output_dir / "weights" / step_name(step)) if step else config.model.name
    model = models.load_model(name, torch.float32, CPU)
    files = rollouts.complete_parts(rollouts.step_folder(config.output_dir, step))
    limits = rollouts.Limits(step, 0, model.config.vocab_size, None, 1.0, config.compaction.window_size)
    return segments.Policy(model, torch.float32), *stepping.read_batch(files, limits, config, 0, 1, CPU)


def gap(policy, batch):
    return float((segments.forward(policy, batch, 2048).logprobs - batch.old_logprobs).abs().max())


def gradient(policy, batch, config, **settings):
    policy.zero_grad()
    stepping.add_gradient(policy, batch, config.model_copy(update={"train": config.train.model_copy(update=settings)}))
    return torch.cat([parameter.grad.flatten() for parameter in policy.parameters()]).double()


def main():
    out = Path(sys.argv[1] if len(sys.argv) > 1 else "outputs/compaction").resolve()
    arguments = [str(ROOT / "configs" / "sentiment.toml"), *FLAGS.split(), "--output_dir", str(out)]
    if not (out / "final").exists():
        subprocess.run([sys.executable, "run.py", *arguments], cwd=ROOT, check=True)
    config = load_config(arguments)
    for step in range(config.steps):
        policy, batch, metrics = load(config, step)
        print(
            f"step {step}: {metrics['evictions']:.1f} evictions a row, largest gap {gap(policy, batch):.1e}", flush=True
        )

    policy, batch, _ = load(config, 0)
    whole = replace(batch, rows=[replace(row, expires=None) for row in batch.rows])
    print(f"step 0 without the replay: largest gap {gap(policy, whole):.1e}")
    exact = gradient(policy, batch, config)
    for mode, segment_len in (("exact", 8), ("detached", 64), ("detached", 8)):
        found = gradient(policy, batch, config, segment_mode=mode, segment_len=segment_len)
        error, cosine = (found - exact).norm() / exact.norm(), torch.cosine_similarity(found, exact, dim=0)
        print(f"{mode} segments of {segment_len}: relative error {error:.2g}, cosine {cosine:.3f}", flush=True)


if __name__ == "__main__":
    main()

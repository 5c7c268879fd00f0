"""Run configs/distill.toml, and print the held-out KL from the student to its teacher before and after.

    python benchmarks/distillation.py [--output_dir FOLDER] [--section.key VALUE ...]

Each student samples its own completions of openings that training never saw. The KL is exact over the vocabulary at
each of their tokens, and is computed with HF's own forward. A finished run in the folder is measured as it is.
"""

import subprocess
import sys
import time
from itertools import groupby
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))
from examples.sentiment import held_out
from flatgrpo.config import load_config

SAMPLES = 4  # of each opening


@torch.no_grad()
def measure(name, teacher, tokenizer, new_tokens):
    """For each opening, the mean KL(student || teacher) and the student's mean entropy, a token: [openings, 2]."""
    student, found = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), []
    plain = dict(do_sample=True, top_k=0, max_new_tokens=new_tokens, pad_token_id=tokenizer.eos_token_id)
    openings = sorted((tokenizer.encode(row["prompt"]) for row in held_out()), key=len)
    torch.manual_seed(0)
    for _, same_length in groupby(openings, len):  # one batch, with no padding
        prompts = torch.tensor(list(same_length)).repeat_interleave(SAMPLES, 0)
        ids = student.generate(prompts, attention_mask=torch.ones_like(prompts), **plain)
        ends = ids[:, prompts.shape[1] :] == tokenizer.eos_token_id
        sampled = ends.cumsum(1) - ends.long() == 0  # up to and including the first end token
        logits = [model(ids[:, :-1], logits_to_keep=ends.shape[1]).logits for model in (student, teacher)]
        for rows in torch.arange(len(ids)).split(SAMPLES):
            ours, theirs = (x[rows][sampled[rows]].log_softmax(-1) for x in logits)
            found.append([(ours.exp() * x).sum(-1).mean().item() for x in (ours - theirs, -ours)])
    return torch.tensor(found)


def main() -> None:
    settings = [str(ROOT / "configs" / "distill.toml"), *sys.argv[1:]]
    config, start = load_config(settings), time.monotonic()
    final = ROOT / config.output_dir / "final"
    if not final.exists():
        subprocess.run([sys.executable, "run.py", *settings], cwd=ROOT, check=True)
    teacher = AutoModelForCausalLM.from_pretrained(config.loss.teacher, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(config.model.name)
    before, after = (measure(n, teacher, tokenizer, config.infer.max_new_tokens) for n in (config.model.name, final))
    for label, values in {"before": before, "after": after, "change": after - before}.items():
        (kl, entropy), error = values.mean(0), values[:, 0].std() / len(values) ** 0.5
        print(f"{label}: KL {kl:.3f} ± {error:.3f} nats a token, entropy {entropy:.2f}")
    print(f"{len(before)} held-out openings, {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()

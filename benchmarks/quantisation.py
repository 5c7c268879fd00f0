"""Train SmolLM2-135M for a few steps on a quantised base, and measure its memory, mismatch and what is saved.

    python benchmarks/quantisation.py KIND [--output_dir FOLDER] [--section.key VALUE ...]

KIND is nf4 or int8. Each KL is from the trained policy, in nats a token, exact over the vocabulary, on the completions
of the run's last step. A finished run in the folder is measured as it is.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import peft
import pyarrow.parquet as pq
import torch

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))
from flatgrpo.config import load_config
from flatgrpo.model import loading as models, quantize as quantized

CPU, FLOAT32 = torch.device("cpu"), torch.float32
FLAGS = "--model.name HuggingFaceTB/SmolLM2-135M-Instruct --model.dtype float32 --lora.rank 16 --train.lr 3e-4"
FLAGS += " --steps 4 --infer.prompts_per_step 2 --infer.max_new_tokens 16 --infer.max_staleness 0 --eval.max_prompts 1"


@torch.no_grad()
def distributions(model, rows):
    """[completion tokens, vocabulary]"""
    logits = [model(torch.tensor([row["input_ids"]])).logits[0, row["prompt_len"] - 1 : -1] for row in rows]
    return torch.cat(logits).double().log_softmax(-1)


def megabytes(model):
    return sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()]) / 1e6


def main():
    kind, *flags = sys.argv[1:]
    settings = [str(ROOT / "configs" / "sentiment.toml"), *FLAGS.split(), "--model.quantize", kind]
    config = load_config(settings := [*settings, "--output_dir", f"outputs/{kind}", *flags])
    out, name = ROOT / config.output_dir, config.model.name
    if not (out / "final").exists():
        subprocess.run([sys.executable, "run.py", *settings], cwd=ROOT, check=True)
    metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    print(f"largest mismatch_kl: {max(m['mismatch_kl'] for m in metrics):.1e}")
    start = time.process_time()
    sizes = [megabytes(models.load_whole(models.Source(name), torch.bfloat16, x)) for x in (kind, "")]
    print(f"weights with bfloat16 compute: {sizes[0]:.0f} MB, against {sizes[1]:.0f} MB unquantised")
    print(f"loading both: {time.process_time() - start:.1f} CPU seconds")

    def quantised_again():
        quantized.quantize(model := models.load_weights(str(out / "final"), FLOAT32), kind, FLOAT32)
        return model

    adapters = out / "weights" / "latest"
    rows = pq.read_table(out / "rollouts" / f"step_{config.steps - 1:06d}").to_pylist()
    trained = distributions(models.load_model(str(adapters), FLOAT32, CPU, kind), rows)
    others = {
        "final/": lambda: models.load_weights(str(out / "final"), FLOAT32),
        "the adapters on the original weights": lambda: peft.PeftModel.from_pretrained(
            models.load_weights(name, FLOAT32), adapters
        ),
        "final/ quantised again": quantised_again,
        "the quantised start": lambda: models.load_weights(name, FLOAT32, kind),
    }
    for label, load in others.items():
        kl = (trained.exp() * (trained - distributions(load().eval(), rows))).sum(-1).mean()
        print(f"KL to {label}: {kl:.1e}")


if __name__ == "__main__":
    main()

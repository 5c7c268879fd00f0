"""Wall time until the quickstart reaches a held-out accuracy, for flatgrpo and for TRL. Needs `pip install trl`.

    python benchmarks/time_to_accuracy.py [--target 0.5] [--seeds 0 1 2] [--give-up 4]

Both get the settings of configs/quickstart.toml, and start-up counts. Every 2 steps the run and its clock are paused,
and this script scores its weights with eval.py's code.
"""

import argparse
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))
from flatgrpo.config import ModelConfig, load_config
from flatgrpo.heldout import score_part, summarise
from flatgrpo.model import loading as models
from flatgrpo.task import load_task

EVERY, MICRO_BATCH = 2, 64


def with_trl(out, seed):
    import trl
    from transformers import AutoModelForCausalLM, TrainerCallback

    from flatgrpo.rewards import scoring as rewards

    config = load_config([])
    task, infer = load_task(config, check_prompts=False), config.infer
    model = AutoModelForCausalLM.from_pretrained(config.model.name)
    stops = [token for text, token in task.tokenizer.get_vocab().items() if any(s in text for s in infer.stop)]
    model.generation_config.eos_token_id = [task.tokenizer.eos_token_id, *stops]

    class Saver(TrainerCallback):
        def on_step_end(self, arguments, state, control, **_):
            if state.global_step % EVERY == 0:
                model.save_pretrained(f"{out}/saving")
                os.renames(f"{out}/saving", f"{out}/weights/step_{state.global_step:06d}")

    arguments = trl.GRPOConfig(
        out,
        seed=int(seed),
        max_steps=config.steps,
        num_generations=infer.group_size,
        max_completion_length=infer.max_new_tokens,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=infer.prompts_per_step * infer.group_size // MICRO_BATCH,
        learning_rate=config.train.lr,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        beta=config.loss.kl_coef,
        disable_dropout=True,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    trl.GRPOTrainer(model, rewards.exact_match, arguments, task.train.dataset, callbacks=[Saver()]).train()


def race(side, seed, target, most_seconds=math.inf):
    """(seconds, steps, accuracy) at the first evaluation that reaches the target or `most_seconds`, or the last."""
    config = load_config([])
    task = load_task(config, check_prompts=False)
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as log:
        ours = ["run.py", "--output_dir", out, "--seed", str(seed), "--eval.path", "", "--checkpoint.every", "0"]
        command = ours if side == "flatgrpo" else [__file__, "--trl", out, str(seed)]
        process, seconds = psutil.Popen([sys.executable, *command], stdout=log, stderr=subprocess.STDOUT), 0.0
        try:
            for step in range(EVERY, config.steps + 1, EVERY):
                start, folder = time.monotonic(), Path(out) / "weights" / f"step_{step:06d}"
                while not folder.exists():
                    assert process.poll() is None, log.seek(0) or log.read()
                    assert process.memory_info().rss < psutil.virtual_memory().total / 2, "stopped at the memory cap"
                    time.sleep(0.1)
                seconds += time.monotonic() - start
                for member in (family := [process, *process.children(recursive=True)]):
                    member.suspend()
                model = models.load_for_sampling(ModelConfig(name=str(folder), dtype="float32"))
                accuracy = summarise(score_part(model, task, config, 0, 1), task, config)["accuracy"]
                for member in family:
                    member.resume()
                if accuracy >= target or seconds >= most_seconds:
                    break
        finally:
            process.send_signal(signal.SIGINT if side == "flatgrpo" else signal.SIGKILL)
            process.wait()
    return seconds, step, accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=float, default=0.5)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--give-up", type=float, default=4, help="stop TRL at this multiple of our time; inf: never")
    options = parser.parse_args()
    print("| seed | flatgrpo | TRL | speed-up |\n|---|---|---|---|")
    for seed in options.seeds:
        ours = race("flatgrpo", seed, options.target)
        theirs = race("trl", seed, options.target, options.give_up * ours[0])
        cells = [f"{seconds:.0f} s, {steps} steps, {accuracy:.0%}" for seconds, steps, accuracy in (ours, theirs)]
        ratio = "over " * (theirs[2] < options.target) + f"{theirs[0] / ours[0]:.1f}x"
        print(f"| {seed} | {cells[0]} | {cells[1]} | {ratio if ours[2] >= options.target else 'none'} |", flush=True)


if __name__ == "__main__":
    os.chdir(ROOT)
    with_trl(*sys.argv[2:]) if sys.argv[1:2] == ["--trl"] else main()

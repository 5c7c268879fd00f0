"""The other side of versus_trl.py: TRL's GRPOTrainer, or a plain generate-and-backward loop.

It takes one JSON argument, and appends a line to metrics.jsonl for each step.
"""

import json
import sys
import time
from pathlib import Path

import tool_work
import torch
from datasets import Dataset, Image
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    TrainerCallback,
)
from transformers.generation.continuous_batching import ContinuousBatchingManager

job = json.loads(sys.argv[1])
GROUP, ROWS, CUDA = len(job["lengths"][0]), len(job["lengths"][0]) * job["groups"], torch.cuda.is_available()
current = {"step": 0, "start": 0.0, "time_generate": 0.0, "tokens": 0, "turn": 0}


def now():
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def lengths():
    return job["lengths"][current["step"] > 0] * job["groups"]


def rank_in_group(completion_ids, **_):
    tokens = sum(map(len, completion_ids))
    if job["turns"] > 1:  # those hold the tools' results too
        assert tokens > ROWS * (job["turns"] - 1) * tool_work.RESULT_TOKENS
        tokens = current["turn"] * sum(lengths())
    current.update(time_generate=now() - current["start"], tokens=tokens, turn=0)
    return [float(row % GROUP) for row in range(len(completion_ids))]


def record():
    seconds = now() - current["start"]
    with open(Path(job["out"]) / "metrics.jsonl", "a") as file:
        file.write(
            json.dumps(current | {"time_step": seconds, "time_train": seconds - current["time_generate"]}) + "\n"
        )
    current.update(step=current["step"] + 1, start=now())


def force_lengths(model, end):
    """Make the end token come at each row's length and never before, in both of HF's decoding loops."""
    generate, add_request = model.generate, ContinuousBatchingManager.add_request

    def forced(input_ids, **options):
        last = torch.tensor(lengths(), device=input_ids.device) + input_ids.shape[1] - 1

        def processor(ids, scores):
            scores[:, end] = torch.where(ids.shape[1] >= last, 1e4, -torch.inf)
            if job["turns"] > 1:
                scores[:, end - 2 : end] = -torch.inf
                if token := tool_work.forced_token(ids.shape[1] - input_ids.shape[1], lengths()[0], turn, end):
                    scores[:, token] = 1e4
            return scores

        turn = current["turn"]
        current["turn"] += 1
        return generate(input_ids=input_ids, logits_processor=[processor], **options)

    def limited(manager, request_id, **options):
        limit = lengths()[int(request_id.removeprefix("req_")) % ROWS]
        return add_request(manager, request_id=request_id, **options | {"max_new_tokens": limit, "eos_token_id": -1})

    model.generate, ContinuousBatchingManager.add_request = forced, limited


def with_trl(model, tokenizer, prompts):
    import trl.chat_template_utils

    class Timer(TrainerCallback):
        def on_train_begin(self, *_, **__):
            current["start"] = now()

        def on_step_end(self, *_, **__):
            record()

    settings, tools, room = dict(job["settings"]), None, max(job["lengths"][1])
    if job["turns"] > 1:
        tokenizer.response_template = trl.chat_template_utils.qwen3_template | {"start_anchor": tool_work.START}
        tools, room = [tool_work.fetch], job["turns"] * (room + tool_work.RESULT_TOKENS) - 64
    if settings.get("use_transformers_continuous_batching"):  # by default its cache takes most of the memory
        blocks = ROWS * (2 + (job["prompt_len"] + max(job["lengths"][1])) // 32)
        settings["transformers_continuous_batching_config"] = dict(
            block_size=32, num_blocks=blocks, max_batch_tokens=1024
        )
    arguments = trl.GRPOConfig(
        job["out"],
        max_steps=1000,  # versus_trl.py stops it
        num_generations=GROUP,
        max_completion_length=room,
        gradient_accumulation_steps=ROWS // settings["per_device_train_batch_size"],
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        beta=0.0,
        disable_dropout=True,
        bf16=job["dtype"] == "bfloat16",
        use_cpu=not CUDA,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        gradient_checkpointing=False,
        **settings,
    )
    options = dict(processing_class=tokenizer, callbacks=[Timer()], tools=tools)
    trl.GRPOTrainer(model, rank_in_group, arguments, prompts, **options).train()


def plain(model, tokenizer, prompts):
    model, size = model.to("cuda" if CUDA else "cpu"), job["settings"]["per_device_train_batch_size"]
    optimizer = torch.optim.AdamW(model.parameters(), job["lr"], weight_decay=0, fused=True)
    autocast = torch.autocast(model.device.type, torch.bfloat16, enabled=job["dtype"] == "bfloat16")
    current["start"] = now()
    for batch in prompts.iter(job["groups"]):
        ids = tokenizer(batch["prompt"], return_tensors="pt").input_ids.repeat_interleave(GROUP, 0).to(model.device)
        start, options = ids.shape[1], dict(do_sample=True, top_k=0, max_new_tokens=max(lengths()))
        with autocast:
            ids = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        rewards = torch.tensor(rank_in_group([row[start : start + n] for row, n in zip(ids, lengths(), strict=True)]))
        advantages = ((rewards - rewards.mean()) / rewards[:GROUP].std()).to(model.device)
        for rows in torch.tensor(lengths()).argsort().split(size):
            own = torch.tensor(lengths())[rows]
            tokens, mask = ids[rows, : start + own.max()], (torch.arange(own.max()) < own[:, None]).to(model.device)
            with autocast:
                logits = model(tokens[:, :-1], logits_to_keep=mask.shape[1], use_cache=False).logits
            logprobs = logits.float().log_softmax(-1).gather(2, tokens[:, start:, None])[..., 0]
            (-(advantages[rows, None] * logprobs)[mask].sum() / sum(lengths())).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        record()


if __name__ == "__main__":
    prompts = Dataset.from_list([json.loads(line) for line in Path(job["prompts"]).read_text().splitlines()])
    if "image" in prompts.column_names:
        assert job["baseline"] == "trl", "The plain loop takes no images. Run `pip install trl`."
        prompts, tokenizer = prompts.cast_column("image", Image()), AutoProcessor.from_pretrained(job["model"])
        model = AutoModelForImageTextToText.from_pretrained(job["model"], dtype=torch.float32).requires_grad_(False)
        for trained in (model.get_decoder(), model.get_output_embeddings()):  # the tower is frozen, as ours is
            trained.requires_grad_(True)
    else:
        model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(job["model"])
    force_lengths(model, getattr(tokenizer, "tokenizer", tokenizer).eos_token_id)
    (with_trl if job["baseline"] == "trl" else plain)(model, tokenizer, prompts)

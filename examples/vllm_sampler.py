"""A sampler on vLLM's offline API, in place of infer.py. It shares only the run folder with the trainer.

    python train.py CONFIG                     # in flatgrpo's environment
    python examples/vllm_sampler.py CONFIG     # in one with vLLM and flatgrpo's dependencies

It samples single turns as the only worker, and does not evaluate: use eval.py on the weights. Give it a GPU of its own
with CUDA_VISIBLE_DEVICES, since vLLM takes most of the memory. It has run only on a CPU build of vLLM 0.32,
with VLLM_ENABLE_V1_MULTIPROCESSING=0. Watch `mismatch_kl_no_lag`: it shows whether new weights have arrived whole.
"""

import sys
from pathlib import Path
from typing import Any

from vllm import LLM, SamplingParams

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import processes
from config import Config, check_sampling, load_config
from infer import next_job
from prompting import prompts, templates, transcript
from runfolder import rollouts, versions
from sampler.task import Task, load_task
from scoring import rewards
from scoring.retries import OnError
from support.utils import UserError, wait_for


class WorkerExtension:
    """vLLM adds this method to its workers."""

    def load_version(self: Any, folder: str) -> None:
        self.reload_weights(weights_path=folder)
        # On a CPU the output layer keeps a packed copy of its weights. If they are tied, a reload leaves it stale.
        if self.device.type == "cpu" and (head := getattr(self.get_model(), "lm_head", None)) is not None:
            head.quant_method.process_weights_after_loading(head)


def main() -> None:
    config = load_config(description=__doc__)
    check_sampling(config)
    infer, config.eval.path = config.infer, ""
    unsupported = {
        "lora.rank": config.lora.rank,
        "compaction.window_size": config.compaction.window_size,
        "chat.tools": config.chat.tools,
        "chat.environment": config.chat.environment,
        "data.messages_column": config.data.messages_column,
        "infer.resample_rounds": infer.resample_rounds,
        "infer.workers": infer.workers > 1,
    }
    if keys := [key for key, value in unsupported.items() if value]:
        raise UserError(f"{Path(__file__).name} does not support {', '.join(keys)}. Unset that, or use infer.py.")
    if config.weights.keep_last <= infer.max_staleness:
        raise UserError(
            "Weights could be pruned while vLLM reads them. Set weights.keep_last above infer.max_staleness."
        )
    task = load_task(config, check_prompts=True)
    llm = LLM(
        config.model.name,
        dtype=config.model.dtype,
        seed=config.seed,
        generation_config="vllm",  # not the model's own top-k or top-p
        logprobs_mode="processed_logprobs",  # after the temperature, as the trainer computes them
        worker_extension_cls=f"{Path(__file__).stem}.WorkerExtension",
        enforce_eager=True,  # starts sooner; without it vLLM compiles the model
    )
    out, loaded = config.output_dir, versions.Version()

    while True:
        version, step = wait_for(lambda: next_job(config, worker=0), f"sampler: waiting for {out / 'weights'}", 60)
        if not isinstance(step, int):
            return
        if version != loaded:
            folder = versions.folder(out, version.number).resolve() if version.number else config.model.name
            llm.collective_rpc("load_version", args=(str(folder),))
            llm.reset_prefix_cache()  # its keys and values come from the old weights
            loaded = version
        records = [record | {"policy_version": version.number} for record in roll_out(llm, task, config, step)]
        rollouts.write(rollouts.part_path(out, step, 0, 1), records, {"weights_id": version.id})


def roll_out(llm: LLM, task: Task, config: Config, step: int) -> list[dict[str, Any]]:
    infer = config.infer
    asked = prompts.draw(task.train, [step * infer.prompts_per_step + i for i in range(infer.prompts_per_step)])
    ends = {task.tokenizer.eos_token_id} - {None}
    ends |= templates.end_of_turn(task.tokenizer, ends)
    unsaid = transcript.unsaid_tokens(task.tokenizer, ends)
    limits = {"max_tokens": infer.max_new_tokens, "stop": infer.stop, "stop_token_ids": list(ends)}
    settings = SamplingParams(n=infer.group_size, temperature=infer.temperature, logprobs=0, **limits)
    outputs = llm.generate([{"prompt_token_ids": prompt.ids} for prompt in asked], settings, use_tqdm=False)

    records, arguments = [], []
    for group_id, (prompt, output) in enumerate(zip(asked, outputs, strict=True)):
        for sample in output.outputs:
            ids = list(sample.token_ids)  # the stop token is among them, though vLLM's own text leaves it out
            said = ids[:-1] if sample.finish_reason == "stop" and not isinstance(sample.stop_reason, str) else ids
            text = transcript.decode_after(prompt.ids, [token for token in said if token not in unsaid], task.tokenizer)
            logprobs = [entry[token].logprob for token, entry in zip(ids, sample.logprobs, strict=True)]
            records.append(
                {
                    "input_ids": prompt.ids + ids,
                    "prompt_len": len(prompt.ids),
                    "logprobs": [0.0] * len(prompt.ids) + logprobs,
                    "group_id": group_id,
                    "finish_reason": sample.finish_reason,
                    "prompt_id": prompt.id,
                    "prompt": prompt.text,
                    "completion": text,
                }
            )
            reply = text if isinstance(prompt.content, str) else [{"role": "assistant", "content": text}]
            arguments.append(prompt.columns | {"prompts": prompt.content, "completions": reply, "completion_ids": ids})
    columns = {name: [row[name] for row in arguments] for name in arguments[0]}
    on_error = OnError(infer.reward_retries, infer.reward_pause, infer.on_reward_error == "invalid")
    scores = rewards.score(task.rewards, columns, infer.reward_timeout, infer.reward_concurrency, on_error)
    return [record | score for record, score in zip(records, scores, strict=True)]


if __name__ == "__main__":
    processes.run_script(main, "sampler")

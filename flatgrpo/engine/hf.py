"""The reference engine: HF's own `generate` and cache, for any causal model. A step runs one prompt to its end.

Some architectures' caches give other logits than their forward, a few only past a window. So whenever a sequence is the
longest yet, it is checked against a plain forward. If that fails, each token takes a whole forward from then on.
"""

import inspect
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from flatgrpo.config import CompactionConfig, InferConfig
from flatgrpo.engine.engine import Engine, Request, eos_token_ids
from flatgrpo.engine.sampling import sample_tokens
from flatgrpo.errors import UserError, brief, log
from flatgrpo.model import attention, lm_head, loading, vision

ERROR_LIMIT = {torch.float32: 1e-3, torch.bfloat16: 0.3}  # of the mean error in a sequence's log-probabilities


class HFEngine(Engine):
    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, infer: InferConfig, window: CompactionConfig
    ) -> None:
        if window.window_size:
            attention.require_fast_path(model, "compaction.window_size is set")
        end_tokens = eos_token_ids(tokenizer, model.generation_config, model.config.get_text_config())
        super().__init__(tokenizer, end_tokens, window)
        self.model = model
        self.model_name = model.name_or_path  # where the run's first weights are; `load_engine` knows better
        self.batch_size = infer.batch_size
        self.use_cache = True
        self.longest_checked = 0

    def load_weights(self, folder: Path | None) -> None:
        if folder:
            loading.load_in_place(self.model, folder)
        else:
            loading.reset_in_place(self.model, self.model_name)

    @torch.inference_mode()
    def step(self) -> list[Request]:
        batch: list[Request] = []  # with one prompt, so that nothing is padded
        while self.waiting and len(batch) < self.batch_size:
            request = self.waiting[0]
            if batch and (request.prompt_ids, request.images) != (batch[0].prompt_ids, batch[0].images):
                break
            batch.append(self.waiting.popleft())

        if batch and self.use_cache:
            try:
                self._generate(batch)
                self._check(max(batch, key=lambda request: len(request.ids)))
                return batch
            except (UserError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # whatever its cache trips over
                log(f"sampler: {self.model_name} cannot use its cache ({brief(error)}). A token takes a whole forward.")
                self.use_cache = False
        for request in batch:
            request.ids, request.logprobs, request.support_sizes, request.finish_reason = [], [], [], ""
            while not request.finish_reason:
                self._sample([request], self._logits(request, request.prompt_ids + request.ids, 1))
        return batch

    def _generate(self, batch: list[Request]) -> None:
        def force_our_tokens(_: Tensor, logits: Tensor) -> Tensor:
            """Leaves `generate` no choice but the tokens that we sampled."""
            return torch.full_like(logits, -torch.inf).scatter_(1, self._sample(batch, logits), 0.0)

        def finished(*_: Any, **__: Any) -> Tensor:
            return torch.tensor([bool(request.finish_reason) for request in batch], device=self.model.device)

        most = max(len(request.uniforms) for request in batch)
        # `generate` fills whatever we leave unset from the model's own defaults, so those go away meanwhile.
        defaults, self.model.generation_config = self.model.generation_config, GenerationConfig()
        try:
            with self._inputs(batch[0], batch[0].prompt_ids) as inputs:
                self.model.generate(
                    **inputs,
                    attention_mask=torch.ones_like(inputs["input_ids"]),
                    generation_config=GenerationConfig(
                        max_new_tokens=most, do_sample=True, num_return_sequences=len(batch)
                    ),
                    logits_processor=[force_our_tokens],
                    stopping_criteria=[finished],
                )
        finally:
            self.model.generation_config = defaults

    def _sample(self, batch: list[Request], logits: Tensor) -> Tensor:
        """logits [rows, vocabulary] -> tokens [rows, 1], which are added to the requests that have not finished."""
        uniforms = [request.uniforms[0 if request.finish_reason else len(request.ids)] for request in batch]
        result = sample_tokens(logits, uniforms, [request.params for request in batch])
        for request, (token, logprob, support_size) in zip(batch, result.tolist(), strict=True):
            if not request.finish_reason:
                self.add_token(request, int(token), logprob, support_size)
        return result[:, :1].long()

    def _check(self, request: Request) -> None:
        """Raise ValueError unless a plain forward gives the same log-probabilities to the last tokens."""
        ids = request.prompt_ids + request.ids
        if len(ids) <= self.longest_checked or len(request.ids) < 2:
            return
        count = min(64, len(request.ids))
        past_short = len(ids) - 1 - (attention.traits(self.model).short_rope_length or 0)
        if past_short > 0:  # tokens from before the rotary frequencies changed are not comparable
            count = min(count, past_short)
        tensor, temperature = partial(torch.tensor, device=self.model.device), request.params.temperature or 1.0
        support_sizes = tensor(request.support_sizes[-count:]) if request.support_sizes else None
        logits = self._logits(request, ids[:-1], count)
        expected = lm_head.token_scores(logits, tensor(ids[-count:]), tensor([temperature]), support_sizes)[0]
        error = float((expected - tensor(request.logprobs[-count:])).abs().mean())
        if error * min(1.0, temperature) > ERROR_LIMIT.get(self.model.dtype, 0.3):
            raise ValueError(f"its log-probabilities are off by {error:.2g}")
        self.longest_checked = len(ids)

    def _logits(self, request: Request, ids: list[int], count: int) -> Tensor:
        """A plain forward. Returns the logits after the last `count` tokens, [count, vocabulary]."""
        can_skip = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        options = {"logits_to_keep": count} if can_skip else {}
        with self._inputs(request, ids) as inputs:
            return self.model(**inputs, **options, use_cache=False).logits[0, -count:]

    def _inputs(self, request: Request, ids: list[int]) -> AbstractContextManager[dict[str, Tensor]]:
        picture = vision.ImageInputs(request.prompt_ids, request.images) if request.images else None
        return vision.whole_inputs(self.model, torch.tensor([ids], device=self.model.device), picture)

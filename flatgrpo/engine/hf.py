"""The reference engine: HF's own `generate` and cache, for any causal model. A step runs one prompt to its end.

Some architectures' caches give other logits than their forward, a few only past a window. So whenever a sequence is the
longest yet, it is checked against a plain forward. If that fails, each token takes a whole forward from then on.

Axes: R rows, V vocabulary.
"""

import inspect
from collections import deque
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from flatgrpo.engine.engine import Engine, Request, eos_token_ids
from flatgrpo.engine.sampling import sample_tokens
from flatgrpo.errors import UserError, brief, lacking_memory, log
from flatgrpo.model import attention, lm_head, loading, vision

CHECKED_TOKENS = 64  # at the end of a sequence


class HFEngine(Engine):
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, batch_size: int) -> None:
        super().__init__(tokenizer, eos_token_ids(tokenizer, model.generation_config, model.config.get_text_config()))
        self.model = model
        self.model_name = str(model.name_or_path)  # where the run's first weights are; `load_engine` knows better
        self.batch_size = batch_size
        self.use_cache = True
        self.longest_checked = 0

    def load_weights(self, folder: Path | None) -> None:
        if folder:
            loading.load_in_place(self.model, folder)
        else:
            loading.reset_in_place(self.model, self.model_name)

    @torch.inference_mode()
    def step(self) -> list[Request]:
        if not self.waiting:
            return []
        batch = [self.waiting.popleft()]  # with one prompt, so that nothing is padded
        while self.waiting and len(batch) < self.batch_size and self.waiting[0].prompt_key == batch[0].prompt_key:
            batch.append(self.waiting.popleft())

        if self.use_cache:
            try:
                self._check(batch[0], *self._generate(batch))
                return batch
            except Exception as error:  # whatever its cache trips over
                if isinstance(error, UserError) or lacking_memory(error):
                    raise
                log(f"sampler: {self.model_name} cannot use its cache ({brief(error)}). A token takes a whole forward.")
                self.use_cache = False
        for request in batch:
            request.ids, request.logprobs, request.support_sizes, request.finish_reason = [], [], [], ""
            while not request.finish_reason:
                self._sample([request], self._logits(request, request.prompt_ids + request.ids, 1))
        return batch

    def _generate(self, batch: list[Request]) -> tuple[list[int], Tensor]:
        """Finish the requests. Returns the tokens that the first row took in, and the log-probabilities after its last.

        That row is as long as the longest, since `generate` runs every row until all have finished.
        """
        last_logprobs: deque[Tensor] = deque(maxlen=CHECKED_TOKENS)

        def force_our_tokens(ids: Tensor, logits: Tensor) -> Tensor:
            """Leaves `generate` no choice but the tokens that we sampled."""
            if ids.shape[1] - 1 == attention.traits(self.model).short_rope_length:
                last_logprobs.clear()  # those from before the rotary frequencies changed are not comparable
            last_logprobs.append(logits[0].log_softmax(-1))
            return torch.full_like(logits, -torch.inf).scatter_(1, self._sample(batch, logits), 0.0)

        def finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return ids.new_tensor([request.finish_reason != "" for request in batch]).bool()

        most = max(len(request.uniforms) for request in batch)
        # `generate` fills whatever we leave unset from the model's own defaults, so those go away meanwhile.
        defaults, self.model.generation_config = self.model.generation_config, GenerationConfig()
        try:
            with self._inputs(batch[0], batch[0].prompt_ids) as inputs:
                ids = self.model.generate(
                    **inputs,
                    attention_mask=torch.ones_like(inputs["input_ids"]),
                    max_new_tokens=most,
                    do_sample=True,
                    num_return_sequences=len(batch),
                    logits_processor=[force_our_tokens],
                    stopping_criteria=[finished],
                )
        finally:
            self.model.generation_config = defaults
        return ids[0, :-1].tolist(), torch.stack(list(last_logprobs))

    def _sample(self, batch: list[Request], logits: Tensor) -> Tensor:
        """logits [R, V] -> tokens [R, 1], which are added to the requests that have not finished."""
        uniforms = [request.uniforms[0 if request.finish_reason else len(request.ids)] for request in batch]
        logits = lm_head.restrict(logits, [request.next_allowed() for request in batch])
        result = sample_tokens(logits, uniforms, [request.params for request in batch])
        for request, sampled in zip(batch, result.tolist(), strict=True):
            if not request.finish_reason:
                self.add_token(request, *sampled)
        return result[:, :1].long()

    def _check(self, request: Request, ids: list[int], logprobs: Tensor) -> None:
        """Raise ValueError unless a plain forward gives these log-probabilities [count, V] after the last tokens."""
        if len(ids) > self.longest_checked and len(logprobs) > 1:
            expected = self._logits(request, ids, len(logprobs)).float().log_softmax(-1)
            error = (expected.exp() * (expected - logprobs).abs()).nansum(-1).mean()  # a sampled token's, on average
            if error > (1e-3 if self.model.dtype == torch.float32 else 0.3):
                raise ValueError(f"its log-probabilities are off by {error:.2g}")
            self.longest_checked = len(ids)

    def _logits(self, request: Request, ids: list[int], count: int) -> Tensor:
        """A plain forward. Returns the logits after the last `count` tokens, [count, V]."""
        can_skip = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        options = {"logits_to_keep": count} if can_skip else {}
        with self._inputs(request, ids) as inputs:
            return self.model(**inputs, **options, use_cache=False).logits[0, -count:]

    def _inputs(self, request: Request, ids: list[int]) -> AbstractContextManager[dict[str, Tensor]]:
        images = vision.ImageInputs(request.prompt_ids, request.images) if request.images else None
        return vision.whole_inputs(self.model, torch.tensor([ids], device=self.model.device), images)

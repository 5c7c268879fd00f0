"""The settings of both sides, and which of them go together. `make docs` writes docs/configuration.md from this file.

A type here checks one setting. The functions at the end check several at once, and load nothing.
"""

import json
import re
import sys
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat as Float0,
    NonNegativeInt as Int0,
    PositiveFloat,
    PositiveInt,
)

from flatgrpo import flags as commandline, repeats
from flatgrpo.errors import UserError
from flatgrpo.files import mode_for_copy

QUICKSTART = Path("configs/quickstart.toml")
Text = Annotated[str, Field(min_length=1)]
Name = Annotated[str, Field(pattern=r"^[\w.-]+$")]  # it becomes part of a metric's name
Share = Annotated[float, Field(gt=0, le=1)]
Table = Annotated[dict[str, Any], BeforeValidator(lambda x: json.loads(x) if isinstance(x, str) else x)]
MAX_STEP_SAMPLES, MAX_STEP_TOKENS = 2**20, 2**32  # a sampler holds an object for each, and a random number for each
TERM_CHOICES = {
    "function": ("rl", "sft", "opd"),
    "mask": ("completion", "prompt", "all"),
    "weight": ("auto", "advantage"),
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class ModelConfig(Section):
    """The model to train. See models.md."""

    name: Text
    """Hub name or folder of a causal language model, which may take images, with safetensors weights. Remote code is
    never run."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The compute type. `"auto"` is `"bfloat16"` where the GPU or CPU has instructions for it, and else `"float32"`.
    `"float16"`, with loss scaling, is for a GPU such as the T4."""
    quantize: Literal["", "nf4", "int8"] = ""
    """`"nf4"` or `"int8"`: train LoRA adapters on a quantised base."""
    processor_kwargs: dict[str, Any] = {}
    """Settings of the model's image processor."""


class Source(Section):
    """Where prompts come from."""

    path: str = ""
    """A file, a folder, a hub name, `"file.py:function"` or `"reasoning-gym:task"`."""
    subset: str = ""
    """The subset of a hub dataset."""
    split: str = ""
    """The split, or a slice of one such as `"train[:90%]"`. Empty means `train` for training and `test` for evaluation,
    where the source has splits."""
    kwargs: dict[str, Any] = {}
    """Keyword arguments of the function or the reasoning-gym task that `path` names."""


class NamedSource(Source):
    """One of several. Where it says nothing of how a row becomes a prompt, [data] does."""

    name: Name
    """Letters, digits, `_`, `-` and `.`. It names the source's metrics."""
    path: Text
    """As `data.path`."""
    prompt_column: Text | None = None
    """If it is left out, `data.prompt_column` holds."""
    answer_column: Text | None = None
    """If it is left out, `data.answer_column` holds."""
    allow_unanswered: bool | None = None
    """If it is left out, `data.allow_unanswered` holds."""
    prompt_template: str | None = None
    """If it is left out, `data.prompt_template` holds."""
    system_prompt: str | None = None
    """If it is left out, `data.system_prompt` holds."""


class MixConfig(NamedSource):
    """One `[[data.mix]]` table for each source. An `[[eval.sets]]` table has the same keys, except `weight`."""

    weight: Float0 = 1.0
    """The source's share of the prompts, relative to the other weights."""


class DataConfig(Source):
    """The training prompts. See data.md."""

    mix: list[MixConfig] = []
    """Several named sources to draw from, in place of `data.path`."""
    curriculum: str = ""
    """Empty draws prompts evenly. `"learnable"` or `"file.py:function"` weights them by how they have gone."""
    prompt_column: Text = "prompt"
    """The column with the prompt, as text or a list of messages."""
    answer_column: Text = "answer"
    """The column that reward functions get as `answer`."""
    allow_unanswered: bool = False
    """Use a row even if it lacks a column that a reward needs, and no other reward reads the row."""
    chat: bool = False
    """Send a text prompt as a user message through the chat template."""
    system_prompt: str = ""
    """Added to chats that have no system message. Implies `data.chat`."""
    prompt_template: str = ""
    """Text in which each `{column}` is replaced by the row's value. It becomes the prompt."""
    bad_prompts: Literal["refuse", "skip"] = "refuse"
    """An empty, over-long, unreadable or unanswered prompt stops the run. With `"skip"` it is reported and left out. No
    prompt is ever cut."""
    messages_column: str = ""
    """The column with whole conversations. If it is set, they are trained on as given and nothing is sampled."""
    tools_column: str = "tools"
    """The column with each row's tool schemas for the chat template, if the data has it. `""` ignores it."""
    image_column: str = "auto"
    """The column with each row's images. `"auto"` takes `images` or `image`, if it holds any and the model takes them.
    `""` ignores them."""
    max_image_pixels: PositiveInt = 25_000_000
    """A larger image is a bad prompt."""
    chat_template_kwargs: dict[str, Any] = {}
    """Passed to the chat template."""
    fake: bool = False
    """Train on random tokens and rewards, with no sampler. The `infer` keys give the batch's shape."""
    fake_prompt_len: PositiveInt = 32
    """Tokens in each fake prompt."""


class RewardConfig(Section):
    """One `[[rewards]]` table for each reward function. See rewards.md."""

    name: Text
    """A built-in reward, or `"file.py:function"`."""
    weight: float = 1.0
    """Its factor in the summed reward."""
    kwargs: dict[str, Any] = {}
    """More keyword arguments for the function, such as `{ strict = true }`."""
    per_group: bool = False
    """Call the function on one group at a time, as a judge that ranks a group needs. Evaluation leaves it out."""


class ChatConfig(Section):
    """Tools and several turns. See environments.md."""

    template: str = ""
    """A Jinja file to use in place of the tokenizer's chat template."""
    tools: list[Text] = []
    """Functions that the model may call, each as `"file.py:function"`."""
    environment: str = ""
    """A `"file.py:function"` that supplies the next user turn."""
    max_turns: PositiveInt = 8
    """Most assistant turns in an episode."""
    max_tokens: Int0 = 0
    """Most tokens in an episode's context. 0 is the model's own limit."""
    concurrency: PositiveInt = 1
    """Episodes whose tools or environment may run at once, on threads. 1 runs them on the sampler's main thread."""
    preserve_all_thinking: bool = False
    """Keep every earlier reasoning block in the context."""
    preserve_thinking_between_tool_calls: bool = False
    """Keep those since the last user message."""


class EnvironmentConfig(Section):
    """A class with state that plays the other side of each episode. See environments.md."""

    name: str = ""
    """A `"file.py:Class"`, or a function that returns an instance. Each episode gets its own."""
    kwargs: dict[str, Any] = {}
    """Keyword arguments of its constructor."""
    timeout: PositiveFloat | Literal["auto"] = "auto"
    """Seconds for one call of a tool or a method. `"auto"` is 60 for a class, and no limit for plain functions."""
    concurrency: PositiveInt | Literal["auto"] = "auto"
    """Calls at once. `"auto"` runs a class's episodes side by side, and is `chat.concurrency` for plain functions. 1
    runs all on the sampler's main thread."""
    max_result_chars: PositiveInt | Literal["auto"] = "auto"
    """A tool's result is cut to this many characters, with a notice. `"auto"` is 10,000 for a class, and no limit for
    plain functions."""


class AgentConfig(Section):
    """A program that plays each episode, and calls the model through OpenAI's or Anthropic's API. See agents.md."""

    name: str = ""
    """A `"file.py:function"`, plain or async. It may name `base_url`, `api_key` and any columns."""
    command: list[Text] = []
    """A program and its arguments, in place of `agent.name`."""
    timeout: PositiveFloat = 1800.0
    """Seconds for one episode, with the time that it waits for the model."""
    max_calls: PositiveInt = 64
    """Most replies of the model in an episode. A further call gets an error."""
    concurrency: PositiveInt = 64
    """Episodes at once in each sampler. Each is a process."""
    host: Text = "127.0.0.1"
    """The address that the endpoint listens on."""

    @property
    def on(self) -> bool:
        return bool(self.name or self.command)

    @property
    def label(self) -> str:
        """Its name in messages, and that of its reward."""
        return self.name.rpartition(":")[2] or ("agent" if self.command else "")


class InferConfig(Section):
    """The sampler. See how-it-works.md."""

    prompts_per_step: PositiveInt = 8
    """Groups in a step, over all workers."""
    group_size: PositiveInt = 8
    """Completions for each prompt. A step may have about a million in all."""
    max_new_tokens: PositiveInt = 256
    """The most tokens in one turn. Every prompt must leave this much room in the model's context."""
    temperature: PositiveFloat = 1.0
    """Divides the logits. The model's own generation defaults are ignored."""
    top_k: Int0 = 0
    """Sample from only so many of the likeliest tokens. 0 is all."""
    top_p: Share = 1.0
    """Of the top k, keep the fewest tokens whose probabilities add up to this."""
    stop: list[Text] = []
    """Stop strings. The token that completes one stays in the completion. End tokens always stop."""
    json_schema: Table = {}
    """A JSON schema, as a table or as JSON text, that every completion has to fit. Evaluation uses it too."""
    batch_size: PositiveInt = 128
    """The most sequences that are decoded at once, whatever the group size."""
    cache_gb: Float0 = 0.0
    """The most that a sampler's KV cache may take. 0 sizes it from the free memory."""
    compile: bool | Literal["auto"] = "auto"
    """Compile the model's layer for decoding, and use CUDA graphs on a GPU: `true`, `false` or `"auto"`."""
    engine: Literal["hf", "vllm"] = "hf"
    """`"hf"` samples on the model's own code in transformers, and `"vllm"` with vLLM."""
    engine_kwargs: dict[str, Any] = {}
    """More arguments for vLLM's `LLM`."""
    workers: PositiveInt = 1
    """The number of samplers. They split each step's prompts."""
    max_staleness: Int0 = 1
    """How many updates old a rollout's weights may be. At 0 the two sides take turns, and a run is on-policy and
    reproducible."""
    resample_rounds: Int0 = 0
    """Dynamic sampling: how often a group with equal rewards is replaced by one on a fresh prompt."""
    reward_timeout: PositiveFloat = 600.0
    """Seconds that one call of a reward function may take."""
    reward_concurrency: PositiveInt = 16
    """Most samples that a per-sample reward function scores at once. 1 scores in the sampler's own process, which CUDA
    needs."""
    reward_retries: Int0 = 2
    """How often a reward that raises or times out is tried again."""
    reward_pause: Float0 = 1.0
    """Seconds before the first retry. It doubles for each further one, up to 300."""
    on_reward_error: Literal["stop", "invalid"] = "stop"
    """After the last retry, `"stop"` ends the run and `"invalid"` leaves the failing samples out."""


class TrainConfig(Section):
    """The trainer. See how-it-works.md and scaling.md."""

    ranks: PositiveInt = 1
    """The trainer's processes. For more than one, `run.py` uses torchrun."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """`"adamw"`, or `"sgd"` with no momentum or decay."""
    lr: Float0 = 1e-6
    """The peak learning rate."""
    warmup_steps: Int0 = 0
    """The steps over which the learning rate rises linearly to its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`"constant"`, or a `"linear"` or `"cosine"` decay from the peak towards 0 at `steps`."""
    updates_per_batch: PositiveInt = 1
    """How often a step goes through its batch."""
    minibatches: PositiveInt = 1
    """Split the batch's groups into this many parts, and take an optimizer update on each."""
    max_policy_lag: Int0 = 0
    """How many steps old a row may be, for a replay buffer. The larger of this and `infer.max_staleness` applies."""
    weight_decay: Float0 = 0.0
    """AdamW's weight decay, on all parameters."""
    max_grad_norm: Float0 = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""
    segment_len: PositiveInt | Literal["auto"] = 2048
    """Most tokens in one forward pass. Lower it to save activation memory. `"auto"` is the most that fit."""
    segment_mode: Literal["exact", "detached"] = "exact"
    """`"exact"`, or `"detached"`, which is faster but lets no gradient into earlier segments."""
    shard: bool = False
    """Split weights, gradients and optimizer state over the ranks with FSDP2."""
    vision: bool = False
    """Train the vision tower too."""
    max_bad_gradients: PositiveInt = 3
    """A gradient that is not finite is skipped. This many in a row stop the run."""
    stop_on_collapse: bool = True
    """Save and stop a run that has collapsed, once its rewards have given no gradient for 20 steps."""
    export_tokens: bool = False
    """Write each step's per-token values to `tokens/`."""


class TermConfig(Section):
    """One term of the loss."""

    function: Text = "rl"
    """`"rl"`, `"sft"`, `"opd"` or `"file.py:function"`."""
    name: str = ""
    """Its name in the metrics. Empty is the function's."""
    mask: Text = "completion"
    """Its tokens: `"completion"`, `"prompt"`, `"all"` or `"file.py:function"`."""
    weight: Annotated[float | Text, Field(union_mode="left_to_right")] = "auto"
    """A number, `"advantage"` or `"file.py:function"`. `"auto"` is 1 for `sft` and `opd`, and otherwise the
    advantage."""
    tau: float = 1.0
    """Factor of the advantage in the weight."""
    kwargs: dict[str, Any] = {}
    """More keyword arguments for a function of your own."""

    def label(self) -> str:
        return self.name or self.function.rpartition(":")[2]

    def from_user(self, field: str = "function") -> bool:
        """Whether the field names a function of the user's."""
        return isinstance(getattr(self, field), str) and getattr(self, field) not in TERM_CHOICES[field]

    def uses_advantage(self) -> bool:
        return self.weight == "advantage" or (self.weight == "auto" and self.function not in ("sft", "opd"))


class OverlayConfig(TermConfig):
    function: Text
    """As `loss.primary.function`."""


class LossConfig(Section):
    """The objective. See loss.md for the formulas and the published variants."""

    kl_coef: Float0 = 0.04
    """The factor of the KL term. At 0 no reference model is loaded."""
    kl_clamp: Annotated[float, Field(gt=0, le=80)] = 20.0  # exp(89) overflows float32
    """Bound on the log-ratio in the KL term, at most 80."""
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The ratio is clipped below at 1 minus this."""
    clip_high: Float0 = 0.2
    """The ratio is clipped above at 1 plus this."""
    baseline: Literal["mean", "leave_one_out"] = "mean"
    """The group's `"mean"`, or `"leave_one_out"` for the mean of the other samples."""
    scale: Literal["group", "batch", "reward", "mean", "none"] = "group"
    """Divide advantages by the standard deviation of the `"group"`, of the `"batch"`, or by `"none"`. `"reward"`
    normalises each reward within the group before it is weighted. `"mean"` divides by the group's mean absolute
    reward, which gives a rare success more weight."""
    ratio: Literal["token", "sequence"] = "token"
    """One ratio for each `"token"`, or the geometric mean over a `"sequence"`."""
    trust_region: Literal["clip", "clamp", "probability", "none"] = "clip"
    """PPO's `"clip"`, CISPO's `"clamp"`, DPPO's `"probability"`, or `"none"`."""
    max_probability_shift: PositiveFloat = 0.2
    """The bound of the `"probability"` trust region."""
    normalize: Literal["token", "sequence", "constant"] = "token"
    """`"token"` is a mean over the step's tokens, `"sequence"` a mean of each sequence's mean, and `"constant"` divides
    by sequences times `infer.max_new_tokens`."""
    log_ratio_coef: Float0 = 0.0
    """Factor of the squared log-ratio against the sampler."""
    importance_cap: Float0 = 0.0
    """Bound of the truncated importance correction for sampler mismatch. 0 is off."""
    kl_cap: Float0 = 0.0
    """Bound on each token's KL. 0 is off."""
    entropy_coef: float = 0.0
    """Factor of the entropy bonus."""
    balance_coef: Float0 = 0.0
    """Factor of the routers' balance loss, in a mixture of experts. 0 is off."""
    mask_truncated: bool = False
    """Leave samples that hit the length limit out of the loss."""
    overlong_buffer: Int0 = 0
    """Tokens before the length limit over which a penalty on the reward grows. 0 is off."""
    overlong_penalty: Float0 = 1.0
    """The overlong penalty at the length limit."""
    whole_rows: bool = False
    """Give an edited `grpo_loss` every row whole, for one more forward pass."""
    teacher: str = ""
    """Hub name or folder of the teacher for an `opd` term."""
    primary: TermConfig = TermConfig()
    """The first term of the loss."""
    overlays: list[OverlayConfig] = []
    """More terms, each a `[[loss.overlays]]` table with the keys of `loss.primary`. `function` is required."""

    def terms(self) -> dict[str, TermConfig]:
        """By their keys in the settings, the primary first."""
        return {"loss.primary": self.primary} | {f"loss.overlays[{i}]": term for i, term in enumerate(self.overlays)}


class LoraConfig(Section):
    """Adapters. See models.md."""

    rank: Int0 = 0
    """Train LoRA adapters of this rank. 0 trains all weights."""
    alpha: PositiveFloat = 32.0
    """An adapter's output is scaled by alpha / rank."""
    targets: list[Text] = []
    """Names of the modules to adapt, which may include `"experts"`. Empty is the language model's inner linear
    layers."""
    merge: bool = True
    """Write `final/` as a whole model with the adapters merged in. Otherwise it holds the adapters."""


class EvalConfig(Source):
    """Held-out prompts. Without `eval.path` or `eval.sets`, nothing is evaluated. See evaluation.md."""

    every: Int0 = 50
    """Steps between evaluations, beside those before the first step and after the last. 0 leaves only those two."""
    temperature: Float0 = 0.0
    """The temperature of evaluation. 0 is greedy."""
    top_k: Int0 = 0
    """As `infer.top_k`, for evaluation only."""
    top_p: Share = 1.0
    """As `infer.top_p`, for evaluation only."""
    max_prompts: Int0 = 0
    """Evaluate only this many prompts, from the start of each set. 0 is all."""
    samples: PositiveInt = 1
    """Completions for each prompt. Above 1 it needs an `eval.temperature` above 0."""
    pass_at: list[PositiveInt] = []
    """Each k to report pass@k for, at most `eval.samples`. Empty is 1 and `eval.samples`."""
    sets: list[NamedSource] = []
    """Several named sources, each with its own curve, in place of `eval.path`."""
    rewards: list[RewardConfig] = []
    """`[[eval.rewards]]` tables, which score held-out prompts in place of `[[rewards]]`."""
    keep_best: bool = False
    """Keep the weights with the best held-out result in `best/`."""

    @property
    def on(self) -> bool:
        return bool(self.path or self.sets)


class CompactionConfig(Section):
    """Evicting old tokens from the KV cache of a long completion."""

    window_size: Int0 = 0
    """Most completion tokens that the sampler's cache keeps beside the prompt. 0 is off."""
    stride: Int0 = 0
    """How many of the oldest tokens are evicted when the window is full: 1 to `compaction.window_size`."""


class RepetitionConfig(Section):
    """Finding completions that loop. See evaluation.md."""

    window: PositiveInt = repeats.WINDOW
    """Characters in each window that `repetition_frac` scans."""
    stride: PositiveInt = repeats.STRIDE
    """Characters between windows, at most `repetition.window`."""
    threshold: PositiveFloat = repeats.THRESHOLD
    """A window repeats if its compression ratio is above this."""


class WeightsConfig(Section):
    """The weights that the trainer publishes for the samplers."""

    keep_last: PositiveInt = 2
    """Published versions that stay on disk."""
    keep_every: Int0 = 0
    """Also keep those whose number is a multiple of this. 0 keeps no more."""


class CheckpointConfig(Section):
    """Checkpoints, from which a run resumes. See scaling.md."""

    every: Int0 = 50
    """Steps between checkpoints, beside those at the end and on SIGTERM. 0 leaves only those."""
    keep_last: PositiveInt = 2
    """Checkpoints that stay on disk."""
    keep_every: Int0 = 0
    """Also keep those whose step is a multiple of this. 0 keeps no more."""


class RolloutsConfig(Section):
    """The stored rollouts. See formats.md."""

    keep_last: Int0 = 0
    """Trained steps whose rollouts stay on disk. 0 is all. Those since the newest checkpoint always stay."""
    keep_every: Int0 = 0
    """Also keep those whose step is a multiple of this. 0 keeps no more."""


class LogConfig(Section):
    """Trackers. See evaluation.md."""

    trackers: list[Text] = []
    """Where metrics go besides the run folder, such as `["wandb", "trackio"]`."""
    project: Text = "flatgrpo"
    """The trackers' project."""
    run_name: str = ""
    """The run's name there. Empty is that of `output_dir`."""
    kwargs: dict[str, dict[str, Any]] = {}
    """More arguments for a tracker's `init`, by tracker: `{ wandb = { entity = "lab" } }`."""


class Config(Section):
    output_dir: Path = Path("outputs/demo")
    """The run folder. A run that it already holds is resumed."""
    steps: PositiveInt = 100
    """Batches of rollouts to train on."""
    seed: Int0 = 0
    """Fixes the order of prompts and the sampler's random numbers."""
    model: ModelConfig
    data: DataConfig = DataConfig()
    rewards: list[RewardConfig] = []
    chat: ChatConfig = ChatConfig()
    environment: EnvironmentConfig = EnvironmentConfig()
    agent: AgentConfig = AgentConfig()
    infer: InferConfig = InferConfig()
    train: TrainConfig = TrainConfig()
    loss: LossConfig = LossConfig()
    lora: LoraConfig = LoraConfig()
    eval: EvalConfig = EvalConfig()
    compaction: CompactionConfig = CompactionConfig()
    repetition: RepetitionConfig = RepetitionConfig()
    weights: WeightsConfig = WeightsConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    rollouts: RolloutsConfig = RolloutsConfig()
    log: LogConfig = LogConfig()
    _file_mode: int = 0o666  # for the files that hold these settings: no more readable than the config file

    @property
    def may_have_reward(self) -> bool:
        return bool(self.rewards or self.environment.name or self.agent.on)

    @property
    def eval_rewards(self) -> list[RewardConfig]:
        """A judge that compares a group's samples says nothing about how good they all are."""
        return self.eval.rewards or [reward for reward in self.rewards if not reward.per_group]


def all_keys(section: type[BaseModel] = Config, prefix: str = "") -> dict[str, Any]:
    """Every dotted key, with its type."""
    keys = {}
    for name, field in section.model_fields.items():
        keys[prefix + name] = field.annotation
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys |= all_keys(kind, f"{prefix}{name}.")
    return keys


def file_and_flags(argv: Sequence[str]) -> tuple[Path, list[str]]:
    named = bool(argv) and not argv[0].startswith(("--", "-h"))
    return Path(argv[0]) if named else QUICKSTART, list(argv[named:])


def load_config(argv: Sequence[str] | None = None, description: str | None = None) -> Config:
    """Read `[CONFIG] [--section.key VALUE ...]`, and refuse what no command can work with."""
    path, words = file_and_flags(sys.argv[1:] if argv is None else argv)
    config = commandline.read(Config, all_keys(), path, words, description)
    if config.train.optimizer == "sgd" and config.train.weight_decay:
        raise UserError(f'{path}: "sgd" has no weight decay. Set train.weight_decay to 0, or use "adamw".')
    if config.eval.samples > 1 and not config.eval.temperature:
        raise UserError(f"{path}: greedy samples are all the same. Set eval.temperature above 0, or eval.samples to 1.")
    if (k := max(config.eval.pass_at, default=1)) > config.eval.samples:
        raise UserError(f"{path}: pass@{k} needs {k} samples of each prompt. Raise eval.samples.")
    _check_sources(config, path)
    window, stride = config.compaction.window_size, config.compaction.stride
    if window and not 1 <= stride <= window:
        raise UserError(f"{path}: compaction.stride is {stride}. Set it from 1 to compaction.window_size, {window}.")
    try:
        repeats.check_settings(**config.repetition.model_dump())
    except ValueError as error:
        raise UserError(f"{path}: repetition.{error}.") from None
    _check_sizes(config, path)
    if "output_dir" in config.model_fields_set:  # which an assignment would add it to
        config.output_dir = config.output_dir.expanduser()
    if path.exists():  # or else it is built in
        config._file_mode = mode_for_copy(path)
    return config


def _check_sizes(config: Config, path: Path) -> None:
    infer = config.infer
    samples = {
        "infer.prompts_per_step x infer.group_size": infer.prompts_per_step * infer.group_size,
        "infer.prompts_per_step x infer.resample_rounds": infer.prompts_per_step * infer.resample_rounds,
        "eval.samples": config.eval.samples,
        "infer.batch_size": infer.batch_size,
        "infer.workers x train.ranks": infer.workers * config.train.ranks,
    }
    for keys, count in samples.items():
        if count > MAX_STEP_SAMPLES:
            raise UserError(f"{path}: {keys} is {count:,}. Lower it to at most {MAX_STEP_SAMPLES:,}.")
    length = infer.max_new_tokens + (config.data.fake_prompt_len if config.data.fake else 0)
    if (tokens := max(infer.prompts_per_step * infer.group_size, config.eval.samples) * length) > MAX_STEP_TOKENS:
        raise UserError(
            f"{path}: a step could have {tokens:,} tokens, and the limit is {MAX_STEP_TOKENS:,}. "
            "Lower infer.max_new_tokens, infer.group_size or infer.prompts_per_step."
        )


def _check_sources(config: Config, path: Path) -> None:
    for key, single, sources in (
        ("data.mix", config.data, config.data.mix),
        ("eval.sets", config.eval, config.eval.sets),
    ):
        section, names = key.partition(".")[0], [source.name for source in sources]
        if sources and (unused := [name for name in Source.model_fields if getattr(single, name)]):
            raise UserError(f"{path}: {section}.{unused[0]} does not go with {key}. Move it into a [[{key}]] table.")
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f'{path}: two tables of {key} are named "{twice[0]}". Rename one.')
    if config.data.mix and not any(source.weight for source in config.data.mix):
        raise UserError(f"{path}: every weight of data.mix is 0. Raise one.")
    if (curriculum := config.data.curriculum) not in ("", "learnable") and ":" not in curriculum:
        raise UserError(f'{path}: data.curriculum is "{curriculum}". Use "learnable" or "file.py:function".')
    if config.eval.keep_best and not config.eval.on:
        raise UserError(f"{path}: eval.keep_best needs held-out prompts. Set eval.path or [[eval.sets]].")


def check_sampling(config: Config) -> None:
    """Refuse what our sampler cannot do. A trainer that another program feeds is not held to it."""
    given = config.data.messages_column
    if given and (function := config.loss.primary.function) in ("rl", "opd"):
        raise UserError(
            f"data.messages_column gives conversations that were not sampled, which {function} cannot learn from. "
            'Set loss.primary.function to "sft".'
        )
    if config.compaction.window_size and given:
        raise UserError("Compaction covers sampled turns, not data.messages_column. Set compaction.window_size to 0.")
    if config.data.curriculum and given:
        raise UserError("data.curriculum goes by rewards, and those of data.messages_column have none. Remove it.")
    if config.compaction.window_size and config.infer.engine == "vllm":
        raise UserError(
            'vLLM cannot evict tokens from a row. Set compaction.window_size to 0, or infer.engine to "hf".'
        )
    if config.model.quantize and config.infer.engine == "vllm":
        raise UserError(
            "vLLM would not sample with the trainer's quantised weights. "
            'Set infer.engine to "hf", or remove model.quantize.'
        )
    if config.infer.json_schema and config.infer.engine == "vllm":
        raise UserError('infer.json_schema is trained exactly only on our own engine. Set infer.engine to "hf".')
    if config.agent.on:
        _check_agent(config)
    if config.infer.resample_rounds and (given or not config.may_have_reward or config.infer.group_size < 2):
        raise UserError(
            "infer.resample_rounds compares the rewards of a sampled group, so it needs a reward, an infer.group_size "
            "above 1 and no data.messages_column. Set it to 0."
        )
    if any(reward.per_group for reward in config.eval.rewards):
        raise UserError("eval.rewards must score each sample by itself, for results to compare. Remove per_group.")
    if 0 < config.chat.max_tokens <= config.infer.max_new_tokens and not given:
        raise UserError(
            f"chat.max_tokens is {config.chat.max_tokens}, too few for a prompt and a first turn of "
            f"{config.infer.max_new_tokens} tokens. Raise it, or lower infer.max_new_tokens."
        )


def _check_agent(config: Config) -> None:
    if config.agent.name and config.agent.command:
        raise UserError("agent.name and agent.command are both set. Remove one.")
    ours = ["chat.tools", "chat.environment", "environment.name", "data.messages_column", "infer.json_schema"]
    taken = [key for key in ours if attrgetter(key)(config)]
    for source in (config.data, *config.data.mix, *config.eval.sets):
        taken += [f"data.{key}" for key in ("system_prompt", "prompt_template") if getattr(source, key)]
    if taken:
        raise UserError(f"An agent writes its own requests, so {taken[0]} would have no effect. Remove it.")


def truncates(settings: InferConfig | EvalConfig) -> bool:
    """Whether top-k or top-p is set."""
    return settings.top_k > 0 or settings.top_p < 1


def check_training(config: Config) -> None:
    """Refuse what the trainer cannot do. An evaluation is not held to it."""
    check_terms(settings := config.loss)
    if settings.overlong_buffer > config.infer.max_new_tokens:
        raise UserError(
            f"loss.overlong_buffer is {settings.overlong_buffer}, more than a completion can have. "
            f"Set it to at most infer.max_new_tokens, {config.infer.max_new_tokens}."
        )
    if 0 < settings.importance_cap < 1:
        raise UserError("loss.importance_cap is below 1, so it would shrink on-policy tokens too. Try 2, or 0 for off.")
    if config.model.quantize and not config.lora.rank:
        raise UserError("Quantised weights cannot learn, so model.quantize needs adapters. Set lora.rank, such as 16.")
    if config.model.quantize and config.train.shard and config.train.ranks > 1:
        raise UserError("Quantised weights cannot be sharded. Set train.shard to false, or remove model.quantize.")
    distils = any(term.function == "opd" for term in settings.terms().values())
    if distils and not settings.teacher:
        raise UserError("An opd term needs a teacher. Set loss.teacher to a hub name or folder.")
    if settings.teacher and not distils:
        raise UserError('loss.teacher is set, but no term uses it. Set loss.primary.function to "opd", or remove it.')


def check_terms(settings: LossConfig) -> None:
    for place, (key, term) in enumerate(settings.terms().items()):
        for field, built_in in TERM_CHOICES.items():
            if term.from_user(field) and ":" not in (spec := getattr(term, field)):
                choices = ", ".join(f'"{choice}"' for choice in built_in)
                if field == "weight":
                    choices = f"a number, {choices}"
                raise UserError(f'{key}.{field} is "{spec}". Use {choices} or "file.py:function".')
        if not re.fullmatch(r"[\w.-]+", name := term.label()):
            raise UserError(f'{key}.name is "{name}". Use only letters, digits, "_", "-" and ".".')
        if (name in ("sft", "opd") and name != term.function) or (name == "rl" and place):
            owner = "the primary term" if name == "rl" else f"the built-in {name} term"
            raise UserError(f'{key} is named "{name}", which is kept for {owner}. Set {key}.name to another name.')
        if name in [other.label() for other in settings.terms().values()][:place]:
            raise UserError(f'Two loss terms are named "{name}". Set {key}.name to another name.')
        if term.tau != 1 and not term.uses_advantage():
            raise UserError(f'{key}.tau scales the advantage, which is not its weight. Set {key}.weight = "advantage".')
        if term.function in ("rl", "opd") and term.mask in ("prompt", "all"):
            raise UserError(
                f'{key}.mask is "{term.mask}", but {term.function} holds only for tokens that the policy sampled. '
                'Use "completion", or an sft term.'
            )

"""Load the models that a trainer needs, and choose which of their weights learn."""

import torch
from transformers import PreTrainedModel

from flatgrpo.config import Config
from flatgrpo.errors import UserError, log
from flatgrpo.model import attention, loading, lora, vision
from flatgrpo.model.source import ModelSource
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.loss_terms import experts_per_token
from flatgrpo.trainer.policy import Policy
from flatgrpo.trainer.sharding import MetaModel


def load_policies(config: Config, dtype: torch.dtype, world: World) -> tuple[Policy, Policy | None, Policy | None]:
    """The policy, the reference and the teacher. What is trained is float32, and what is frozen the compute `dtype`."""
    shard = config.train.shard and world.size > 1
    if shard and config.model.quantize:  # torchrun may have started more ranks than train.ranks says
        raise UserError("Quantised weights cannot be sharded. Set train.shard to false, or remove model.quantize.")

    def load(name: str, learns: bool = False, quantize: str = config.model.quantize) -> Policy:
        in_float32 = learns and (shard or not config.lora.rank)  # FSDP2 wants one type in a layer, adapters included
        held = torch.float32 if in_float32 else dtype
        if shard:
            meta = MetaModel(name, held, config.model.processor_kwargs, world)
            model = meta.model
        else:
            model = loading.load_model(name, held, world.device, quantize)
            vision.use_processor(model, name, config.model.processor_kwargs)
        policy = Policy(model, dtype).requires_grad_(learns)
        if learns:
            choose_trained(model, config, world)
        if config.compaction.window_size:
            attention.require_fast_path(model, "compaction.window_size is set")
        if shard:
            meta.shard(policy)
        return policy

    policy, reference, teacher = load(config.model.name, learns=True), None, None
    if config.loss.balance_coef:
        experts_per_token(policy.model)  # refuses a model with no routers
    if config.loss.kl_coef and config.lora.rank and not shard:  # a sharded layer can have only one root
        reference = Policy(policy.model, dtype, adapters_off=True)
    elif config.loss.kl_coef:
        reference = load(config.model.name)
    if config.loss.teacher:
        teacher = load(config.loss.teacher, quantize="")
    return policy, reference, teacher


def choose_trained(model: PreTrainedModel, config: Config, world: World) -> None:
    """Freeze the vision tower unless it is to be trained. With LoRA, freeze all and add the adapters."""
    name, tower = config.model.name, vision.tower_parameters(model)
    if config.train.vision and not tower:
        raise UserError(f'train.vision is set, but "{name}" has no vision tower. Set it to false.')
    for parameter in tower:
        parameter.requires_grad_(config.train.vision)
    if not config.lora.rank:
        return
    lora.add(model, config, torch.float32)
    if model.peft_config["default"].target_parameters and len(ModelSource(name).chain()) > 1:  # type: ignore
        raise UserError(
            f"{name} holds adapters, and new ones on fused experts cannot be stacked on those. "
            "Set model.name to a merged model, or take the experts out of lora.targets."
        )
    if world.rank == 0 and (note := lora.note_on_experts(model)):
        log(f"trainer: {note}")

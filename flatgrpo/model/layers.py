"""Small changes to HF's layers: faster and fused linear layers, GELU, long rope by token, and where the experts are.

Axes: B sequences, T tokens, D head size.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from flatgrpo.model import attention

FEW_ROWS = 64
LARGE_WEIGHT = 2**20
LONG_ROPE = 2**30  # added to a position to ask for the long frequencies
HAS_ONEDNN = torch.backends.mkldnn.is_available()
IS_INTEL = "Intel" in str(torch.cpu.get_capabilities().get("cpu_name"))  # MKL keeps its best kernels for those


def choose_kernels(model: PreTrainedModel) -> None:
    """Replace those of transformers' defaults that are wrong or wasteful."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        attention.use_eager(model)  # transformers' SDPA path leaves the cap out
    for module in model.modules():
        # GPT-2's activation is written as eight operations, each of which keeps a tensor for the backward pass.
        if type(module) is NewGELUActivation:
            _set_forward(module, _gelu)


def _set_forward(module: Any, function: Callable[[Any, Tensor], Tensor]) -> None:
    """As a method, since torch.compile would compile each layer anew for a `partial` or a closure."""
    module.forward = MethodType(function, module)


def _gelu(_: nn.Module, x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    language = attention.language_model(model)
    classes = {*(model._no_split_modules or ()), *(language._no_split_modules or ())}
    return [module for module in language.modules() if type(module).__name__ in classes]


def for_decoding(model: Any) -> None:
    """Speed up the model's linear layers on few rows. It can then no longer be trained."""
    for module in model.modules():
        if type(module) in (nn.Linear, Conv1D) and model.device.type == "cpu" and model.dtype == torch.float32:
            if type(module) is Conv1D:  # GPT-2's is [in, out]. Only the order in memory changes.
                module.weight.data = module.weight.data.T.contiguous().T
            _set_forward(module, _linear_forward)
    if attention.on_fast_path(model):
        for projections in _sharing_an_input(model):
            FusedProjections(projections)


def _linear_forward(module: Any, x: Tensor) -> Tensor:
    return linear(x, module.weight.T if isinstance(module, Conv1D) else module.weight, module.bias)


class FusedProjections:
    """Linear layers that take the same input, such as a query, key and value projection, as one matmul.

    The first that is called runs it for all. Their parameters become views of one matrix, so loading works as before.
    """

    def __init__(self, projections: list[nn.Linear]) -> None:
        self.sizes = [projection.out_features for projection in projections]
        self.weight = self._join([projection.weight for projection in projections])
        self.bias = None if projections[0].bias is None else self._join([x.bias for x in projections])
        self.input: Tensor | None = None
        self.outputs: tuple[Tensor, ...] = ()
        for index, projection in enumerate(projections):
            vars(projection)["fused"] = self, index
            _set_forward(projection, _fused_forward)

    def _join(self, parameters: list[Any]) -> Tensor:
        joined = torch.cat([parameter.data for parameter in parameters])
        for parameter, part in zip(parameters, joined.split(self.sizes), strict=True):
            parameter.data = part
        return joined

    def forward(self, index: int, x: Tensor) -> Tensor:
        if index == 0 or x is not self.input:
            self.input, self.outputs = x, linear(x, self.weight, self.bias).split(self.sizes, -1)
        output = self.outputs[index].contiguous()
        if index == len(self.sizes) - 1:
            self.input, self.outputs = None, ()
        return output


def _fused_forward(module: Any, x: Tensor) -> Tensor:
    fused, index = module.fused
    return fused.forward(index, x)


@torch.inference_mode(False)  # inference tensors have no `_version`, which shows an edit in place
@torch.no_grad()
def _sharing_an_input(model: PreTrainedModel) -> list[list[nn.Linear]]:
    """The linear layers that a pass calls once, on one unchanged tensor, in the order of their calls."""
    calls: list[tuple[Any, Tensor, int]] = []
    with ExitStack() as hooks:
        for module in attention.language_model(model).modules():
            if type(module) is nn.Linear:
                hook = module.register_forward_pre_hook(lambda module, x: calls.append((module, x[0], x[0]._version)))
                hooks.enter_context(hook)
        token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        attention.hidden_states(model, token, token, attention.attention)
    uses, groups = Counter(module.weight for module, _, _ in calls), defaultdict(list)
    for module, x, version in calls:
        if uses[module.weight] == 1:
            groups[x, version, module.bias is None, module.weight.dtype].append(module)
    return [group for group in groups.values() if len(group) > 1]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [..., in], weight [out, in] -> [..., out], with no gradient.

    On CPU in float32, torch's own is up to three times slower on few rows, or on a wide output layer. Packing the
    weights ahead for oneDNN would gain under 10% on 32 rows, and take a second copy of them.
    """
    if not (x.is_cpu and x.dtype == torch.float32 and x.numel() and HAS_ONEDNN):
        return F.linear(x, weight, bias)
    rows, wide = x.reshape(-1, x.shape[-1]), weight.shape[0] > 16 * weight.shape[1]
    count, is_large = rows.shape[0], wide or weight.numel() >= LARGE_WEIGHT
    if torch.compiler.is_compiling() and count > 1:  # or each choice below would be compiled anew
        return torch.ops.flatgrpo.linear(x, weight, bias)
    if count > FEW_ROWS:
        return _onednn(x, weight, bias) if wide else F.linear(x, weight, bias)
    if IS_INTEL and count <= (3 if is_large else 8):
        return F.linear(x, weight, bias)
    # With the weight on the left, the library repacks the few rows and reads the weight once, as it lies.
    if torch.compiler.is_compiling():  # this becomes one loop on all cores, with no call to make
        y = (weight * rows).sum(-1, keepdim=True)
    elif wide or (is_large and count >= (4 if IS_INTEL else 5)):  # oneDNN takes longer to start
        y = _onednn(weight, rows, None)
    elif count == 1 and weight.shape[0] % 2 == 0:  # a matrix times a vector runs on one core, but a batch does not
        y = torch.bmm(weight.reshape(2, -1, weight.shape[1]), rows.T.expand(2, -1, -1)).view(-1, 1)
    elif count == 3:  # the library has a kernel for four
        y = torch.mm(weight, F.pad(rows, (0, 0, 0, 1)).T)[:, :3]
    else:
        y = torch.mm(weight, rows.T)
    y = y.T.contiguous().view(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


torch.library.define("flatgrpo::linear", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl("flatgrpo::linear", "default", linear)
torch.library.register_fake("flatgrpo::linear", F.linear)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def patch_long_rope(model: Any) -> int | None:
    """Let the caller choose between Phi's two sets of rotary frequencies. Returns the longest length of the short set.

    A sequence that passes that length gets the long frequencies for all its tokens. transformers decides by the highest
    position in a pass, but our passes mix sequences and cut them. So the caller adds `rope_shift` to each position.
    """
    short_length = None
    for module in model.modules():
        if getattr(module, "rope_type", None) == "longrope":
            short_length = module.config.rope_parameters["original_max_position_embeddings"]
            module.forward = partial(_rope_by_token, module.forward, short_length)
    return short_length


def rope_shift(length: int, short_length: int | None) -> int:
    """What to add to the positions of a sequence. For a predicted token, `length` counts the tokens before it."""
    return LONG_ROPE if short_length is not None and length > short_length else 0


def _rope_by_token(rotary: Callable, short_length: int, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
    """position_ids [B, T] -> cosines and sines, each [B, T, D]"""
    is_long = position_ids >= LONG_ROPE
    short = rotary(x, position_ids.masked_fill(is_long, 0))
    long = rotary(x, F.pad(position_ids % LONG_ROPE, (0, 1), value=short_length))  # one high position selects the set
    return tuple(torch.where(is_long[..., None], a[:, :-1], b) for a, b in zip(long, short, strict=True))


def fused_experts(model: nn.Module) -> dict[str, nn.Parameter]:
    """The weights that hold one matrix for each expert, [experts, rows, columns]."""
    return {
        name: parameter
        for path, module in model.named_modules()
        if hasattr(module, "num_experts") or path.endswith("experts")
        for name, parameter in module.named_parameters(path, recurse=False)
        if parameter.ndim == 3
    }


def routers(model: PreTrainedModel) -> dict[nn.Module, int]:
    """The modules that transformers takes `router_logits` from, each with the index of those in its output."""
    found: dict[nn.Module, int] = {}
    for part in model.modules():
        declared: Any = getattr(part, "can_record_outputs", {}).get("router_logits", [])
        for recorder in declared if isinstance(declared, list) else [declared]:
            router_class, index = getattr(recorder, "target_class", recorder), getattr(recorder, "index", 1)
            found |= {module: index for module in part.modules() if type(module) is router_class}
    return found

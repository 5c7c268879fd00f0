"""What each token of a micro-batch builds on: its ancestors in the prefix tree, and nothing else.

Attention layers get the ancestors' keys and values, and recurrent layers start from an ancestor's state. An ancestor is
in the micro-batch itself, or in the `past`: an earlier segment, which has left what it computed.

Axes: T the micro-batch's tokens, K the keys, Q the queries of a block, H query heads, Hkv key/value heads, D head size.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property, partial
from itertools import accumulate
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.attention as torch_attention
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from flatgrpo.devices import to_device
from flatgrpo.errors import brief, lacking_memory, log
from flatgrpo.model import attention
from flatgrpo.model.attention import Layer
from flatgrpo.model.recurrent import RecurrentLayer
from flatgrpo.trainer.prefix_tree import SHORT, MicroBatch, Node
from flatgrpo.user_code import wanted

BLOCK_TOKENS = 256  # short nodes share an SDPA call up to this size: fewer calls, but more masked-out work
MOST_PADDING = 0.25  # of the tokens in one call of a recurrent layer
FLASH_ATTN_VERSIONS = ["FA3", "FA4"]  # less those that `varlen_works` has found missing or faulty
# torch 2.11 takes fewer key heads than query heads without being told, and later versions must be told.
GROUPED_HEADS = wanted(varlen_attn, {"enable_gqa": True})
# What a segment leaves for later ones: an attention layer's keys and values [T, Hkv, D], or a recurrent layer's state.
States = dict[Layer | RecurrentLayer, tuple[Tensor, ...]]
Past = dict[Node, States]  # the segments above a micro-batch, from the top


def _gather(x: Tensor, indices: Tensor) -> Tensor:
    """x[indices], with a backward that adds up in the same order every time, also on several threads."""
    return F.embedding(indices, x.flatten(1)).unflatten(-1, x.shape[1:])


class Blocks(NamedTuple):
    """A micro-batch's queries in consecutive blocks, each with the keys that it sees."""

    ancestors: list[Node]  # the part of the past that is still visible
    keys: Tensor  # indices into those tokens and then the micro-batch's own, block after block
    query_counts: list[int]
    key_counts: list[int]
    biases: list[Tensor | None]  # for SDPA, [Q, K] of each block; None for a plain sequence
    bounds: list[Tensor]  # for varlen_attn, the running totals of the two counts


class Run(NamedTuple):
    """Tokens that a recurrent layer takes in one go."""

    tokens: list[int]  # indices into T
    origin: Node | None  # it starts from the state after this node; None is the past, or no state
    node: Node | None  # where it ends, if others start from its last state


class TreePass:
    """One forward pass of a micro-batch: the `attend` and `recur` that the model's layers call."""

    def __init__(self, micro_batch: MicroBatch, past: Past, device: torch.device) -> None:
        self.micro_batch, self.past = micro_batch, past
        self.tensor = partial(to_device, device=device)
        self.states: States = {}  # what it leaves for the micro-batch's children, if there are any
        self.evicts = any(node.rows[0].expiry is not None for node in micro_batch.nodes)
        self.blocks: dict[tuple, Blocks] = {}  # layers of one kind share them

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """query [1, H, T, D], key and value [1, Hkv, T, D] -> [1, H, T, D]"""
        varlen = not self.evicts and can_use_varlen(layer, query, value)
        kind = layer.reach, varlen
        if kind not in self.blocks:
            self.blocks[kind] = self._lay_out(layer, query.dtype, varlen)
        ancestors, key_indices, query_counts, key_counts, biases, bounds = self.blocks[kind]

        own = key[0].transpose(0, 1), value[0].transpose(0, 1)
        if self.micro_batch.children:
            self.states[layer] = own
        earlier = [self.past[node][layer] for node in ancestors]
        keys, values = (_gather(torch.cat(parts), key_indices) for parts in zip(*earlier, own, strict=True))
        if varlen:
            output = _varlen(layer, query[0].transpose(0, 1), keys, values, *bounds, max(query_counts), max(key_counts))
            return output.transpose(0, 1)[None]
        by_block = (x.transpose(0, 1)[None].split(key_counts, 2) for x in (keys, values))
        outputs = map(partial(attention.attention, layer), query.split(query_counts, 2), *by_block, biases)
        return torch.cat(list(outputs), 2)

    def _lay_out(self, layer: Layer, dtype: torch.dtype, varlen: bool) -> Blocks:
        """In depth-first order, query q sees key k if k <= q < subtree_end[k].

        Sliding windows and evictions hide some of those. Keys that no query of a block sees are left out, so with
        compaction the cost does not grow with the past.
        """
        micro_batch, roots = self.micro_batch, self.micro_batch.roots
        first_visible = attention.first_visible(layer, roots[0].start)
        ancestors = [node for node in self.past if node.end > first_visible and any(root.sees(node) for root in roots)]
        # Tokens count from the micro-batch's first, so the ancestors' indices are negative.
        nodes = ancestors + micro_batch.nodes
        positions = np.concatenate([np.arange(node.start, node.end) for node in nodes])
        indices = np.arange(-len(positions), 0) + micro_batch.length
        ends = [micro_batch.length] * len(ancestors) + [at + node.size for node, at in micro_batch.offsets.items()]
        subtree_end = np.repeat(ends, [node.length for node in nodes])

        keys, query_counts, biases = [], [], []
        for block in _blocks(micro_batch.nodes, varlen):
            lengths, start = [node.length for node in block], micro_batch.offsets[block[0]]
            count = sum(lengths)
            seen = np.flatnonzero((indices < start + count) & (subtree_end > start))  # it ends with the queries
            bias = None
            is_sequence = block[0].start == 0 and all(node.children for node in block[:-1])
            if self.evicts or not (varlen or is_sequence):
                k, k_end, k_positions = (self.tensor(x[seen]) for x in (indices, subtree_end, positions))
                q, q_positions = k[-count:, None], k_positions[-count:]
                mask = attention.visible(layer, q_positions, k_positions) & (k <= q) & (q < k_end)
                for node, rows, own in zip(block, mask.split(lengths), q_positions.split(lengths), strict=True):
                    expiry = node.rows[0].expiry
                    if expiry is not None:  # clipped, since a sibling may be longer
                        rows &= own[:, None] < self.tensor(expiry.take(positions[seen], mode="clip"))
                if self.evicts or any(layer.reach):  # only then can a key be hidden from the whole block
                    used = mask.any(0)
                    seen, mask = seen[used.cpu().numpy()], mask[:, used]
                bias = attention.as_bias(mask, dtype)
            keys.append(seen)
            query_counts.append(count)
            biases.append(bias)
        counts = query_counts, list(map(len, keys))
        bounds = [self.tensor([0, *accumulate(x)]).int() for x in counts]
        return Blocks(ancestors, self.tensor(np.concatenate(keys)), *counts, biases, bounds)

    def recur(self, layer: RecurrentLayer, x: Tensor) -> Tensor:
        """[1, T, hidden] -> [1, T, hidden]. Runs of one depth go through the layer side by side."""
        calls, sizes, tokens, order = self._recurrent_calls
        ends: dict[Node | None, Any] = {None: next(reversed(self.past.values()))[layer] if self.past else ()}
        outputs = []
        for runs, inputs in zip(calls, _gather(x[0], tokens).split(sizes), strict=True):
            before = tuple(map(torch.cat, zip(*(ends[run.origin] for run in runs), strict=True)))
            output, after = layer.run(inputs.unflatten(0, (len(runs), -1)), before)
            outputs.append(output.flatten(0, 1))
            if runs[0].node:
                ends |= {run.node: state for run, *state in zip(runs, *(y.split(1) for y in after), strict=True)}
        if self.micro_batch.children:
            self.states[layer] = ends[self.micro_batch.nodes[0]]
        return _gather(torch.cat(outputs), order)[None]

    @cached_property
    def _recurrent_calls(self) -> tuple[list[list[Run]], list[int], Tensor, Tensor]:
        """Each call's runs and its size, the tokens of all calls end to end, and where each of T is among those.

        A run whose last state nobody needs is padded on the right, which no earlier token can see.
        """
        calls, sizes, tokens = _side_by_side(self.micro_batch), [], []
        for runs in calls:
            width = max(len(runs[0].tokens), 1 if runs[0].node else 2)  # see RecurrentLayer.run
            sizes.append(width * len(runs))
            for run in runs:
                tokens += run.tokens + run.tokens[-1:] * (width - len(run.tokens))
        return calls, sizes, self.tensor(tokens), self.tensor(np.unique(tokens, return_index=True)[1])


def _side_by_side(micro_batch: MicroBatch) -> list[list[Run]]:
    """The runs of each call of a recurrent layer, longest first. Parents come in earlier calls than their children.

    Each node is a run, except that the children of a node that is not worth sharing take its tokens in again.
    """
    kinds = defaultdict(list)  # by how many runs lead up to them, and by length if they cannot be padded
    inherited: dict[Node, tuple] = {}
    for node, offset in micro_batch.offsets.items():
        depth, origin, tokens = inherited.get(node, (0, None, []))
        tokens = [*tokens, *range(offset, offset + node.length)]
        if not (node.children or micro_batch.children):
            kinds[depth, 0].append(Run(tokens, origin, None))
        elif micro_batch.children or node.is_worth_sharing(len(tokens)):
            kinds[depth, len(tokens)].append(Run(tokens, origin, node))
            depth, origin, tokens = depth + 1, node, []
        inherited |= dict.fromkeys(node.children, (depth, origin, tokens))

    calls: list[list[Run]] = []
    for kind in sorted(kinds):
        calls.append([])
        for run in sorted(kinds[kind], key=lambda run: -len(run.tokens)):
            lengths = [len(other.tokens) for other in [*calls[-1], run]]
            if fmean(lengths) < (1 - MOST_PADDING) * lengths[0]:
                calls.append([])
            calls[-1].append(run)
    return calls


def _blocks(nodes: list[Node], varlen: bool) -> list[list[Node]]:
    """Runs of nodes that share an attention call. `varlen_attn` takes no mask, so each of its runs is one branch."""
    blocks = [nodes[:1]]
    for node in nodes[1:]:
        if varlen:
            joins = bool(blocks[-1][-1].children)  # in depth-first order, this is then its first child
        else:
            size = sum(other.length for other in blocks[-1])
            joins = node.start > 0 and (size < SHORT or size + node.length <= BLOCK_TOKENS)
        if not joins:
            blocks.append([])
        blocks[-1].append(node)
    return blocks


def can_use_varlen(layer: Layer, query: Tensor, value: Tensor) -> bool:
    fits = query.is_cuda and query.dtype == torch.bfloat16 and query.shape[-1] == value.shape[-1] <= 256
    if not fits or layer.softcap or layer.chunk or layer.sinks is not None:
        return False
    return varlen_works(query.device, query.shape[1], value.shape[1], query.shape[-1], bool(layer.window))


def _varlen(layer: Layer, *arguments: Any) -> Any:
    """torch's `varlen_attn`. Its causal mask ends at a sequence's last key, so ancestors' keys can come first."""
    return varlen_attn(*arguments, scale=layer.scale, window_size=((layer.window or 0) - 1, 0), **GROUPED_HEADS)


@cache
def varlen_works(device: torch.device, heads: int, key_heads: int, head_size: int, slides: bool) -> bool:
    """Whether `varlen_attn` agrees with plain attention on such heads, gradients included.

    It runs on flash-attn 3 or 4 if one is installed and passes, and otherwise on torch's own copy of flash-attn 2.
    """
    layer = Layer(torch.nn.Identity(), 1.7 / head_size**0.5, 6 if slides else None, None)
    generator = torch.Generator().manual_seed(0)
    noise = (torch.randn(12, n, head_size, generator=generator) for n in (heads, key_heads, key_heads))
    inputs = tuple(x.to(device, torch.bfloat16) for x in noise)

    # Both give the outputs of the last 7 tokens. The first 5 stand for an ancestor.
    def plain(*qkv: Any) -> Tensor:
        return attention.attention(layer, *(x.float().transpose(0, 1)[None] for x in qkv))[0].transpose(0, 1)[5:]

    def flash(query: Tensor, *kv: Tensor) -> Tensor:
        return _varlen(layer, query[5:], *kv, *torch.tensor([[0, 7], [0, 12]], device=device).int(), 7, 12).float()

    def results(function: Callable) -> tuple:
        output, gradients = torch.autograd.functional.vjp(function, inputs, inputs[0][:7].float())
        return output, *gradients

    version = FLASH_ATTN_VERSIONS[0] if FLASH_ATTN_VERSIONS else None
    try:
        if version:
            torch_attention.activate_flash_attention_impl(version)
        if not all((x - y).norm() < 0.04 * y.norm() for x, y in zip(results(flash), results(plain), strict=True)):
            raise ValueError("it gives other results than plain attention")
        return True
    except ModuleNotFoundError:
        pass
    except Exception as error:  # built for another torch or another GPU, or not for these heads
        if lacking_memory(error):
            raise
        log(f"trainer: not using varlen_attn with {version or 'the built-in kernel'} ({brief(error):.200}).")
    if not version:
        return False
    # The choice holds for the whole process, SDPA included. So heads that have passed on it are checked again.
    FLASH_ATTN_VERSIONS.remove(version)
    if torch_attention.current_flash_attention_impl():
        torch_attention.restore_flash_attention_impl()
    varlen_works.cache_clear()
    return varlen_works(device, heads, key_heads, head_size, slides)

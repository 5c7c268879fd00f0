"""What each token of a micro-batch builds on: its ancestors in the prefix tree, and nothing else.

Attention layers get the ancestors' keys and values, and recurrent layers start from an ancestor's state. An ancestor is
in the micro-batch itself, or in the `past`: an earlier segment, which has left what it computed.

Axes: T the micro-batch's tokens, K the keys, Q the queries of a block, H query heads, Hkv key/value heads, D head size.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.attention as torch_attention
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from flatgrpo.errors import brief, log
from flatgrpo.model import attention
from flatgrpo.model.attention import Layer
from flatgrpo.model.recurrent import RecurrentLayer, State
from flatgrpo.trainer.prefix_tree import SHORT, MicroBatch, Node

BLOCK_TOKENS = 256  # short nodes share an SDPA call up to this size: fewer calls, but more masked-out work
MOST_PADDING = 0.25  # of the tokens in one call of a recurrent layer
# torch 2.11 takes fewer key heads than query heads without being told, and later versions must be told.
GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)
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
    biases: list[Tensor | None]  # for SDPA, [Q, K] of each block; None is the causal mask
    bounds: list[Tensor]  # for varlen_attn, the running totals of the two counts


class TreeAttention:
    """The `attend` of one micro-batch. If that has children, each layer's keys and values go into `states`.

    In depth-first order, query q sees key k if k <= q < subtree_end[k]. Sliding windows and evictions hide some of
    those. Keys that no query of a block sees are left out, so with compaction the cost does not grow with the past.
    """

    def __init__(self, micro_batch: MicroBatch, past: Past, states: States) -> None:
        self.micro_batch, self.past, self.states = micro_batch, past, states
        self.evicts = any(node.rows[0].expiry is not None for node in micro_batch.nodes)
        self.blocks: dict[tuple, Blocks] = {}  # layers of one kind share them

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """query [1, H, T, D], key and value [1, Hkv, T, D] -> [1, H, T, D]"""
        varlen = not self.evicts and can_use_varlen(layer, query, value)
        kind = layer.reach, layer.softcap, varlen
        if kind not in self.blocks:
            self.blocks[kind] = self._lay_out(layer, query, varlen)
        blocks = self.blocks[kind]

        own = key[0].transpose(0, 1), value[0].transpose(0, 1)
        if self.micro_batch.children:
            self.states[layer] = own
        earlier = [self.past[node][layer] for node in blocks.ancestors]
        keys, values = (_gather(torch.cat(parts), blocks.keys) for parts in zip(*earlier, own, strict=True))
        if varlen:
            longest = max(blocks.query_counts), max(blocks.key_counts)
            output = _varlen(layer, query[0].transpose(0, 1), keys, values, *blocks.bounds, *longest)
            return output.transpose(0, 1)[None]
        by_block = (x.transpose(0, 1)[None].split(blocks.key_counts, 2) for x in (keys, values))
        outputs = map(
            partial(attention.attention, layer), query.split(blocks.query_counts, 2), *by_block, blocks.biases
        )
        return torch.cat(list(outputs), 2)

    def _lay_out(self, layer: Layer, query: Tensor, varlen: bool) -> Blocks:
        roots, nodes, device = self.micro_batch.roots, self.micro_batch.nodes, query.device
        first_visible = attention.first_visible(layer, roots[0].start)
        ancestors = [node for node in self.past if node.end > first_visible and any(root.sees(node) for root in roots)]
        before = sum(node.length for node in ancestors)
        offsets = [before + offset for offset in self.micro_batch.offsets]
        ends = [offsets[-1]] * len(ancestors) + [at + node.size for at, node in zip(offsets, nodes, strict=False)]
        subtree_end = np.repeat(ends, [node.length for node in ancestors + nodes])
        positions = np.concatenate([np.arange(node.start, node.end) for node in ancestors + nodes])

        keys, query_counts, biases, end = [], [], [], before
        for block in _blocks(nodes, varlen):
            start, end = end, end + sum(node.length for node in block)
            seen, bias = np.flatnonzero(subtree_end[:end] > start), None
            is_sequence = block[0].start == 0 and all(node.children for node in block[:-1])
            sees_all = not self.evicts and attention.first_visible(layer, block[-1].end - 1) <= 0
            if not varlen and not (is_sequence and sees_all and layer.softcap is None):
                queries = np.arange(start, end)
                arrays = queries[:, None], seen, subtree_end[seen], positions[queries], positions[seen]
                q, k, k_end, q_positions, k_positions = (torch.from_numpy(x).to(device) for x in arrays)
                mask = attention.visible(layer, q_positions, k_positions) & (k <= q) & (q < k_end)
                for node, rows in zip(block, mask.split([node.length for node in block]), strict=True):
                    expiry = node.rows[0].expiry
                    if expiry is not None:
                        expiry = torch.from_numpy(expiry.take(positions[seen], mode="clip"))  # a sibling may be longer
                        rows &= torch.arange(node.start, node.end, device=device)[:, None] < expiry.to(device)
                used = mask.any(0)
                seen, bias = seen[used.cpu().numpy()], attention.as_bias(mask[:, used], query.dtype)
            keys.append(seen)
            query_counts.append(end - start)
            biases.append(bias)
        counts = query_counts, list(map(len, keys))
        bounds = [torch.tensor([0, *accumulate(x)], dtype=torch.int32, device=device) for x in counts]
        return Blocks(ancestors, torch.from_numpy(np.concatenate(keys)).to(device), *counts, biases, bounds)


def _blocks(nodes: list[Node], varlen: bool) -> list[list[Node]]:
    """Runs of nodes that share an attention call. `varlen_attn` takes no mask, so each of its runs is one branch."""
    blocks, size = [nodes[:1]], nodes[0].length
    for node in nodes[1:]:
        if varlen:
            joins = bool(blocks[-1][-1].children)  # in depth-first order, this is then its first child
        else:
            joins = node.start > 0 and (size < SHORT or size + node.length <= BLOCK_TOKENS)
        if not joins:
            blocks.append([])
            size = 0
        blocks[-1].append(node)
        size += node.length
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
    shapes = (7, heads), (12, key_heads), (12, key_heads), (7, heads)  # 7 queries, after 5 tokens of an ancestor
    *inputs, upstream = (torch.randn(*shape, head_size, generator=generator).bfloat16().to(device) for shape in shapes)
    positions = torch.arange(12, device=device)
    bias = attention.as_bias(attention.visible(layer, positions[5:], positions), torch.float32)

    def plain(*qkv: Tensor) -> Tensor:
        return attention.attention(layer, *(x.float().transpose(0, 1)[None] for x in qkv), bias)[0].transpose(0, 1)  # type: ignore[call-arg,arg-type]

    def flash(*qkv: Tensor) -> Tensor:
        bounds = torch.tensor([[0, 7], [0, 12]], dtype=torch.int32, device=device)
        return _varlen(layer, *qkv, *bounds, 7, 12).float()

    @torch.enable_grad()
    def results(function: Callable[..., Tensor]) -> list[Tensor]:
        leaves = [x.clone().requires_grad_() for x in inputs]
        output = function(*leaves)
        return [output, *torch.autograd.grad(output, leaves, upstream.float())]

    expected = results(plain)
    for version in ("FA3", "FA4", None):
        try:
            if version:
                torch_attention.activate_flash_attention_impl(version)
            if all((x - y).norm() < 0.04 * y.norm() for x, y in zip(results(flash), expected, strict=True)):
                return True
            problem = "it gives other results than plain attention"
        except ModuleNotFoundError:
            continue
        except Exception as error:  # built for another torch or another GPU, or not for these heads
            problem = brief(error)
        log(f"trainer: not using varlen_attn with {version or 'the built-in kernel'} ({problem:.200}).")
        if version:
            with suppress(AttributeError):
                torch_attention.restore_flash_attention_impl()
    return False


class Run(NamedTuple):
    """Tokens that a recurrent layer takes in one go."""

    depth: int  # how many runs of the micro-batch lead up to it
    hands_on: bool  # whether others start from its last state
    tokens: list[int]  # indices into T
    origin: Node | None  # it starts from the state after this node; None is the past, or no state
    node: Node  # where it ends


class TreeRecurrence:
    """The `recur` of one micro-batch. If that has children, each layer's last state goes into `states`.

    Runs of one depth go through the layer side by side. One whose last state nobody needs is padded on the right, which
    no earlier token can see. A short inner node gets no run: its children take its tokens in again, which is cheaper.
    """

    def __init__(self, micro_batch: MicroBatch, past: Past, states: States) -> None:
        self.micro_batch, self.past, self.states = micro_batch, past, states

    def __call__(self, mixer: RecurrentLayer, x: Tensor) -> Tensor:  # [1, T, hidden]
        calls, order = self._calls
        ends: dict[Node | None, State] = {None: next(reversed(self.past.values()))[mixer] if self.past else ()}
        inputs = _gather(x[0], torch.cat([tokens.flatten() for _, tokens in calls]).to(x.device))
        outputs = []
        for (runs, tokens), part in zip(calls, inputs.split([tokens.numel() for _, tokens in calls]), strict=True):
            before = tuple(map(torch.cat, zip(*(ends[run.origin] for run in runs), strict=True)))
            output, after = mixer.run(part.unflatten(0, tokens.shape), before)
            outputs.append(output.flatten(0, 1))
            if runs[0].hands_on:
                ends |= {run.node: state for run, *state in zip(runs, *(y.split(1) for y in after), strict=True)}
        if self.micro_batch.children:
            self.states[mixer] = ends[self.micro_batch.nodes[0]]
        return _gather(torch.cat(outputs), order.to(x.device))[None]

    @cached_property
    def _calls(self) -> tuple[list[tuple[list[Run], Tensor]], Tensor]:
        """For each call of the layer, its runs and their padded tokens. And where each token's output is, [T]."""
        micro_batch, runs = self.micro_batch, []
        inherited: dict[Node, tuple[int, Node | None, list[int]]] = {}
        for node, offset in zip(micro_batch.nodes, micro_batch.offsets, strict=False):
            depth, origin, tokens = inherited.get(node, (0, None, []))
            tokens = [*tokens, *range(offset, offset + node.length)]
            hands_on = bool(micro_batch.children)
            if node.children:
                hands_on = len(tokens) >= (2 if node.ends_a_prompt() else SHORT)
            if hands_on or not node.children:
                runs.append(Run(depth, hands_on, tokens, origin, node))
            inherited |= dict.fromkeys(node.children, (depth + 1, node, []) if hands_on else (depth, origin, tokens))

        groups: list[list[Run]] = []
        runs.sort(key=lambda run: (run.depth, run.hands_on, -len(run.tokens)))
        for (_, hands_on), alike in groupby(runs, lambda run: (run.depth, run.hands_on)):
            groups.append([])
            for run in alike:
                lengths = [len(other.tokens) for other in [*groups[-1], run]]
                if sum(lengths) < (1 if hands_on else 1 - MOST_PADDING) * lengths[0] * len(lengths):
                    groups.append([])
                groups[-1].append(run)

        calls, order, at = [], np.empty(micro_batch.offsets[-1], np.int64), 0
        for group in groups:
            width = max(len(group[0].tokens), 1 if group[0].hands_on else 2)  # see RecurrentLayer.run
            calls.append((group, torch.tensor([run.tokens + [0] * (width - len(run.tokens)) for run in group])))
            for run in group:
                order[run.tokens] = at + np.arange(len(run.tokens))
                at += width
        return calls, torch.from_numpy(order)

"""Random prefix trees: the gradient is the textbook's, shared tokens run once, and ranks get whole subtrees."""

import itertools
import random
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import torch.nn.attention as torch_attention

from flatgrpo.config import Config
from flatgrpo.model import vision
from flatgrpo.rollouts import Limits, Sample
from flatgrpo.trainer import attention as tree_attention, prefix_tree
from flatgrpo.trainer.batch import Batch
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.policy import Policy

import pictured
import stepping
import textbook
import tiny
from stepping import check, twins

CAN_EVICT = ["gpt2", "llama", "qwen3", "gemma2", "mistral"]  # those for which the textbook builds a mask


def random_tree(rng, rows=7, evictions=False, prompts=(([5], None),)):
    """Each row is the start of an earlier one and then new tokens, maybe none. `prompts` is [(tokens, images)]."""
    records = []
    for ids, images in prompts:
        records.append({"input_ids": list(ids), "evictions": [], "image_files": images, "fixed": len(ids)})
    starts = len(records)
    for index in range(rows):
        parent = records[index] if index < starts else rng.choice(records[starts:])
        whole = len(parent["input_ids"])
        cut = rng.choice([whole, rng.randint(parent["fixed"], whole)])
        ids = parent["input_ids"][:cut] + rng.choices(range(3, 6), k=rng.choice([0, 1, 2, 3, 6, 14, 35]))
        ids += [7] * (len(ids) == parent["fixed"])
        # Mostly the parent's evictions too, so that rows with equal tokens sometimes differ in nothing else.
        evicted = [e for e in parent["evictions"] if e["at"] < min(cut, len(ids) - 1) and rng.random() < 0.9]
        while evictions and len(ids) > 2 and rng.random() < 0.5:
            at = rng.randint(1, len(ids) - 2)
            start = rng.randrange(at)
            evicted.append({"at": at, "start": start, "count": rng.randint(1, at - start)})
        first = rng.randint(parent["fixed"], len(ids) - 1)
        mask = [i == first or (i > first and rng.random() < 0.8) for i in range(len(ids))]
        records.append(parent | {"input_ids": ids, "prompt_len": first, "loss_mask": mask, "evictions": evicted})
    return [
        record | {"group_id": 0, "reward": rng.random(), "temperature": rng.choice([0.7, 1.0])}
        for record in records[starts:]
    ]


def with_logprobs(model, records, rng):
    for record in records:
        inputs = record["input_ids"], record["temperature"], record["evictions"], record.get("pixels")
        with torch.no_grad():
            record["logprobs"] = [x + rng.gauss(0, 0.05) for x in textbook.logprobs(model, *inputs).tolist()]
    return records


def distinct_tokens(records):
    """The different prefixes, with their evictions, that end at a token which has to run."""
    prefixes = set()
    for record in records:
        last_scored = max(itertools.compress(itertools.count(), record["loss_mask"]))
        for end in range(1, last_scored + 1):
            evicted = tuple(tuple(e.values()) for e in record.get("evictions", ()) if e["at"] < end)
            prefixes.add((tuple(record["input_ids"][:end]), evicted))
    return len(prefixes)


@contextmanager
def passes_of(model):
    """Yields a list that gets the number of tokens of each forward pass."""
    sizes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel())):
        yield sizes


def run(folder, records, segment_len, detached=False):
    """The sizes of the passes of one forward and backward."""
    policy = Policy(stepping.loaded(folder, "policy"), torch.float32)
    batch = Batch([Sample.from_columns({"temperature": 1.0} | record) for record in records])
    with passes_of(policy.model) as sizes:
        policy.backward(batch, segment_len, lambda scores, _: scores.logprobs.sum(), detached)
    return sizes


def group(rng, prompt, lengths, first_tokens=range(tiny.VOCAB)):
    completions = [[*rng.choices(first_tokens, k=2), *rng.choices(range(tiny.VOCAB), k=n - 2)] for n in lengths]
    mask = [False] * len(prompt)
    return [
        {"input_ids": prompt + c, "prompt_len": len(prompt), "loss_mask": mask + [True] * len(c)} for c in completions
    ]


@pytest.mark.parametrize("architecture", [*CAN_EVICT, "qwen3_moe", *tiny.FAMILIES, "bloom"])
def test_any_tree_gives_the_textbooks_gradient(model_folder, architecture):
    folder, rng = model_folder(architecture), random.Random(architecture)
    for tree in range({"llama": 6, "qwen3_next": 1, "falcon_h1": 1}.get(architecture, 2)):
        records = random_tree(rng, evictions=architecture in CAN_EVICT and tree % 2)
        expected = textbook.gradient(*twins(folder), with_logprobs(twins(folder)[0], records, rng))
        for segment_len in (2048, rng.randint(20, 50), rng.randint(1 if architecture == "llama" else 6, 12)):
            found, _ = stepping.trained(folder, records, segment_len)
            assert textbook.relative_error(found, expected) < 1e-4, (tree, segment_len)


@pytest.mark.parametrize("architecture", ["qwen3", "mistral", "gemma2", "qwen3_5", "gpt_oss"])
def test_in_bfloat16_a_tree_is_about_as_close_to_float32_as_hfs_own_forward(model_folder, architecture, device):
    """On a GPU the first two run on `varlen_attn`."""
    folder = model_folder(architecture)
    records = random_tree(random.Random(0), rows=8)

    def gradient(model):
        return {name: parameter.grad.float() for name, parameter in model.named_parameters()}

    exact, rounded = textbook.load(folder), textbook.load(folder).bfloat16()
    for model, record in itertools.product((exact, rounded), records):
        textbook.logprobs(model, record["input_ids"], record["temperature"])[record["loss_mask"]].sum().backward()
    limit = 2 * textbook.relative_error(gradient(rounded), gradient(exact)) + 1e-4

    policy = Policy(stepping.loaded(folder, "policy", device=device), torch.bfloat16)
    policy.model.load_state_dict(exact.state_dict())
    batch = Batch([Sample.from_columns(record) for record in records], World(device=device))
    for segment_len in (2048, 30):
        tiny.zero_gradients(policy)
        policy.backward(batch, segment_len, lambda scores, _: scores.logprobs.sum())
        assert textbook.relative_error(gradient(policy.model), gradient(exact)) < limit


@pytest.mark.parametrize("architecture", ["qwen3_5", "mamba2"])
def test_no_single_token_both_takes_a_state_and_hands_one_on(model_folder, architecture):
    """It would take the layer's decoding path, which on a GPU has no gradient. Every fork here is after one token."""
    folder, rng = model_folder(architecture), random.Random(0)
    rows = [[5, 6, 7, 8, *fork, 9, 9] for fork in itertools.product((3, 4), repeat=3)]
    records = [
        {"input_ids": ids, "loss_mask": [i >= 4 for i in range(9)], "reward": rng.random(), "evictions": []}
        | {"group_id": 0, "temperature": 1.0}
        for ids in rows
    ]
    expected = textbook.gradient(*twins(folder), with_logprobs(twins(folder)[0], records, rng), 0)
    layer = next(m for m in stepping.loaded(folder, "policy").modules() if hasattr(m, "conv1d"))
    lengths = []
    with layer.out_proj.register_forward_pre_hook(lambda _, x: lengths.append(x[0].shape[1])):
        for segment_len in (2048, 9, 3, 1):
            assert textbook.relative_error(stepping.trained(folder, records, segment_len, 0)[0], expected) < 1e-4
    assert min(lengths) == 2


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "idefics3"])
def test_a_tree_with_images_gives_the_textbooks_gradient_and_shares_the_text_before_them(tmp_path, family, device):
    folder, rng = str(pictured.save(family, tmp_path / "model")), random.Random(family)
    one, other, system = pictured.picture(1), pictured.picture(2), rng.choices(range(3, 30), k=60)
    prompts = [
        (system + pictured.prompt(folder, images, "so?"), images) for images in [(one,), (other,), (one, other), ()]
    ]
    records, model = random_tree(rng, rows=8, prompts=prompts), textbook.load(folder)
    path = stepping.write_records(tmp_path / "part.parquet", records)
    for record in records:
        if record["image_files"]:
            record["pixels"] = vision.load_processor(folder, {}).inputs(record["input_ids"], record["image_files"])
        inputs = record["input_ids"], record["temperature"], (), record.get("pixels")
        record["logprobs"] = textbook.logprobs(model, *inputs).tolist()
    expected = textbook.gradient(model, model, records, 0)

    policy = Policy(stepping.loaded(folder, "policy", device=device), torch.float32)
    limit = 1e-2 if device.type == "cuda" else 1e-4  # there the tower's convolution runs in TF32
    for segment_len in (2048, 70, 13):
        config = Config(model={"name": folder}, loss={"kl_coef": 0}, train={"segment_len": segment_len})
        batch = stepping.read_batch([path], Limits(0, 0), config, 0, 1, device)[0]
        tiny.zero_gradients(policy)
        with passes_of(policy.model) as sizes:
            stepping.add_gradient(policy, batch, config)
        assert textbook.relative_error({n: p.grad for n, p in policy.model.named_parameters()}, expected) < limit
        if segment_len == 2048:  # the first call is the pass, and the later ones prepare its images
            after_system = sum(len(record["input_ids"]) - len(system) for record in records)
            assert sizes[0] <= len(system) + after_system


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_tree_that_fits_one_pass_runs_each_distinct_token_once(model_folder, architecture):
    rng = random.Random(0)
    for _ in range(15):
        records = random_tree(rng, rows=rng.randint(1, 16), evictions=architecture == "llama")
        distinct = distinct_tokens(records)
        for segment_len in (2048, max(3, distinct)):
            assert sum(run(model_folder(architecture), records, segment_len)) == distinct


def test_whole_subtrees_are_packed_and_only_what_lies_above_them_runs_twice(model_folder):
    rng = random.Random(0)
    system = rng.choices(range(tiny.VOCAB), k=50)
    records = []
    for i in range(6):
        for first in range(3):
            records += group(rng, [*system, *[i] * 10], [11], [first])
    assert run(model_folder(), records, 2048) == [50 + 6 * 40]
    assert run(model_folder(), records, 125) == [50, 120, 120, 50]
    assert max(run(model_folder(), records, 17)) == 17


@pytest.mark.parametrize("segment_len", [2048, 100])
def test_first_tokens_that_completions_share_by_chance_cause_no_more_calls(model_folder, monkeypatch, segment_len):
    def calls(shared):
        rng, records = random.Random(0), []
        for member in range(8):
            records += group(rng, [9] * 20, [80])
            records[-1]["input_ids"][20:23] = [member % 2, member % 4, member] if shared else [member] * 3
        counts, sdpa = [], torch.nn.functional.scaled_dot_product_attention
        model = stepping.loaded(model_folder("qwen3_5"), "policy")
        layer = next(module for module in model.modules() if hasattr(module, "conv1d"))
        with monkeypatch.context() as patch, layer.out_proj.register_forward_hook(lambda *_: counts.append("recur")):
            counted = lambda *args, **kwargs: counts.append("attend") or sdpa(*args, **kwargs)  # noqa: E731
            patch.setattr(torch.nn.functional, "scaled_dot_product_attention", counted)
            return run(model_folder("qwen3_5"), records, segment_len), counts

    (sizes, counts), (unshared_sizes, unshared_counts) = calls(shared=True), calls(shared=False)
    assert counts == unshared_counts and len(sizes) == len(unshared_sizes) and sum(sizes) <= sum(unshared_sizes)


def test_a_tree_may_be_deeper_than_pythons_stack():
    samples = [Sample([1] * depth + [2, 3], prompt_len=depth + 1) for depth in range(1, 1200)]
    rows = prefix_tree.make_rows(samples, Batch(samples).scored, None)
    (micro_batch,) = prefix_tree.plan(rows, 4096)
    assert micro_batch.length == 2 * 1199


def test_detached_cuts_do_not_depend_on_the_other_rows(model_folder):
    folder, rng = model_folder(), random.Random(1)
    records = random_tree(rng, evictions=True)
    policy = Policy(stepping.loaded(folder, "policy"), torch.float32)

    def gradient(batches):
        tiny.zero_gradients(policy)
        for some in batches:
            run(folder, some, 8, detached=True)
        return {name: parameter.grad for name, parameter in policy.named_parameters()}

    assert textbook.relative_error(gradient([records]), gradient(zip(records))) < 1e-4


def test_partition_drops_and_repeats_nothing():
    rng = random.Random(0)
    for rows, ranks in itertools.product((0, 1, 3, 20), (1, 2, 5)):
        samples = [Sample.from_columns(record) for record in random_tree(rng, rows, evictions=True)]
        parts = prefix_tree.partition(samples, ranks)
        assert len(parts) == ranks and sorted(samples.index(s) for part in parts for s in part) == list(range(rows))


def test_partition_keeps_subtrees_whole_unless_a_rank_would_idle():
    def prompts(groups, ranks):
        samples = [Sample([1] * 30 + [prompt] * 50 + [member] * 9) for member in range(4) for prompt in range(groups)]
        return sorted([int(sample.input_ids[30]) for sample in part] for part in prefix_tree.partition(samples, ranks))

    assert prompts(groups=2, ranks=2) == [[0] * 4, [1] * 4]
    assert prompts(groups=1, ranks=2) == [[0] * 2] * 2
    assert prompts(groups=2, ranks=4) == [[0] * 2] * 2 + [[1] * 2] * 2


def varlen_twin(q, k, v, q_ends, k_ends, longest_q, longest_k, causal, scale, window, *_, align=1):
    """What the CUDA operator under torch's `varlen_attn` does: a sequence's last query stands at its last key."""
    assert window[1] == 0 and (longest_q, longest_k) == (q_ends.diff().max(), k_ends.diff().max())
    outputs = []
    sequences = (x.split(ends.diff().tolist()) for x, ends in [(q, q_ends), (k, k_ends), (v, k_ends)])
    for queries, keys, values in zip(*sequences, strict=True):
        keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * scale
        back = torch.arange(len(queries))[:, None] + align * (len(keys) - len(queries)) - torch.arange(len(keys))
        hidden = (back < 0) | ((back > window[0]) & (window[0] >= 0))
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values))
    return torch.cat(outputs), None, None


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_the_layout_for_varlen_attn_gives_the_textbooks_gradient(model_folder, monkeypatch, architecture):
    calls = []
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", lambda *x: calls.append(1) or varlen_twin(*x))
    monkeypatch.setattr(tree_attention, "can_use_varlen", lambda *_: True)
    folder, rng = model_folder(architecture), random.Random(0)
    records = with_logprobs(twins(folder)[0], random_tree(rng, rows=10), rng)
    for segment_len in (2048, 40, 7):
        check(folder, records, segment_len)
    assert calls


def wrong_backward(q, k, *rest):
    return varlen_twin(q, 0.8 * k + 0.2 * k.detach(), *rest)


@pytest.fixture
def varlen_works():
    tree_attention.varlen_works.cache_clear()
    yield lambda slides: tree_attention.varlen_works(tiny.CPU, 4, 2, 64, slides)
    tree_attention.varlen_works.cache_clear()


@pytest.mark.parametrize(
    ("operator", "cause"),
    [
        (varlen_twin, None),
        (lambda *x: varlen_twin(*x, align=0), "other results"),
        (wrong_backward, "other results"),
        (lambda *x: 1 / 0, "ZeroDivisionError"),
    ],
)
@pytest.mark.parametrize("slides", [False, True])
def test_a_kernel_that_fails_or_is_wrong_gives_way_to_sdpa_with_one_line(
    monkeypatch, capsys, varlen_works, operator, cause, slides
):
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", operator)
    monkeypatch.setattr(tree_attention, "FLASH_ATTN_VERSIONS", [])
    with torch.no_grad():  # as when the reference is scored
        assert varlen_works(slides) == (cause is None)
    lines = capsys.readouterr().out.splitlines()
    assert [cause in line for line in lines] == ([True] if cause else [])


def test_a_version_of_flash_attn_that_is_missing_or_wrong_for_any_layer_gives_way_to_the_next(
    monkeypatch, capsys, varlen_works
):
    used = []

    def operator(*arguments):
        used.append(torch_attention.current_flash_attention_impl())
        if used[-1] == "ignores windows":
            arguments = *arguments[:9], (-1, 0)
        return varlen_twin(*arguments)

    torch_attention.register_flash_attention_impl("missing", register_fn=lambda: import_module("no_flash_attn"))
    for version in ("ignores windows", "right"):
        torch_attention.register_flash_attention_impl(version, register_fn=lambda: SimpleNamespace(remove=list))
    monkeypatch.setattr(tree_attention, "FLASH_ATTN_VERSIONS", ["missing", "ignores windows", "right"])
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", operator)
    try:
        assert [varlen_works(slides) for slides in (False, True, False, True)] == [True] * 4
    finally:
        torch_attention.restore_flash_attention_impl()
    assert used == ["ignores windows"] * 2 + ["right"] * 2
    (line,) = capsys.readouterr().out.splitlines()
    assert "with ignores windows" in line


@pytest.mark.cuda
@pytest.mark.parametrize("slides", [False, True])
def test_varlen_attn_agrees_with_plain_attention_on_this_gpu(slides):
    assert tree_attention.varlen_works(torch.device("cuda"), 4, 2, 64, slides)

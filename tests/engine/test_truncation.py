"""Top-k and top-p from the draw to the gradient. The twins are transformers' logits processors and plain autograd."""

import json
import math
import random
import re
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx
from transformers import TopKLogitsWarper, TopPLogitsWarper

import infer
from flatgrpo import rollouts
from flatgrpo.config import Config
from flatgrpo.engine import SamplingParams
from flatgrpo.engine.sampling import sample_tokens, truncate
from flatgrpo.errors import UserError
from flatgrpo.evaluator import Evaluator
from flatgrpo.model import lm_head, loading, vision
from flatgrpo.trainer import loss_terms
from flatgrpo.trainer.policy import Policy

import chatty
import decode
import pictured
import stepping
import textbook
import tiny

SETTINGS = [(1, 1.0), (5, 1.0), (0, 0.8), (7, 0.6), (0, 1e-60), (999, 0.99)]
PROMPTS = [[5, 2, 6], [1, *range(3, 20)]]
LIMITS = rollouts.Limits(0, 0, tiny.VOCAB, None, 1.0)
FIRST_PART = "rollouts/step_000000/part-000-of-001.parquet"
plain = decode.plain


def processed(scores, top_k, top_p):
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores


def draw(logits, uniforms, *params):
    tokens, logprobs, kept = sample_tokens(logits, np.float32(uniforms), [SamplingParams(*params)] * len(logits)).T
    return tokens.long(), logprobs, kept.long()


def renormalised(scores, targets, kept):
    """For each row, its target's log-probability among the `kept` likeliest tokens and itself."""
    found = []
    for row, target, count in zip(scores, targets, kept, strict=True):
        values = row.tolist()
        ranked = sorted(range(len(row)), key=lambda token: (-values[token], token != target))
        found.append(row[target] - row[list({*ranked[: count or None], target})].logsumexp(0))
    return torch.stack(found)


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(("top_k", "top_p"), SETTINGS)
def test_the_tokens_kept_are_those_that_transformers_keeps_and_the_trainer_agrees(top_k, top_p, ties):
    logits = 2 * torch.randn(200, 60, generator=torch.Generator().manual_seed(0))
    logits = (logits.round().bfloat16() if ties else logits).index_fill(1, torch.tensor([7]), -math.inf)
    found = truncate(logits, SamplingParams(0.7, top_k, top_p))
    found, expected = found.float() / 0.7, processed(logits.float() / 0.7, top_k, top_p)
    assert torch.equal(found.sort().values, expected.sort().values) and (ties or torch.equal(found, expected))

    tokens, logprobs, kept = draw(logits, np.arange(200) / 200, 0.7, top_k, top_p)
    assert torch.equal(kept, expected.isfinite().sum(-1))
    for order in (torch.arange(60), torch.arange(60).flip(0)):  # which breaks the ties the other way
        trainer = lm_head.token_scores(logits[:, order], order[tokens], torch.full((200,), 0.7), kept)[0]
        assert trainer.tolist() == approx(logprobs.tolist(), abs=2e-6)


@pytest.mark.parametrize("top_k", [50, 0])
def test_a_real_vocabulary_in_bfloat16_keeps_as_many_and_has_autograds_gradient(top_k, device):
    torch.manual_seed(0)
    rows, vocabulary = 64 if device.type == "cuda" else 3, 151936
    spread, ones = torch.linspace(1, 8, rows, device=device), torch.ones(rows, device=device)
    logits = (spread[:, None] * torch.randn(rows, vocabulary, device=device)).bfloat16()
    tokens, logprobs, kept = draw(logits, np.arange(rows) / rows, 1.0, top_k, 0.95)
    counts = processed(logits.double(), top_k, 0.95).isfinite().sum(-1)
    assert ((kept - counts).abs() / counts).mean() < 1e-3  # a float32 sum may end a few tokens apart in a flat row

    ours = lm_head.token_scores(x := logits.float().requires_grad_(), tokens, ones, kept)[0]
    assert ours.tolist() == approx(logprobs.tolist(), abs=1e-4)
    dropped = truncate(logits, SamplingParams(1.0, top_k, 0.95)).isinf()
    twin = x.masked_fill(dropped, -torch.inf).log_softmax(-1).gather(1, tokens[:, None])
    # Sorted, since the two may keep other tokens of a tie.
    found, expected = (torch.autograd.grad(y.sum(), x)[0].sort().values for y in (ours, twin))
    assert (found - expected).abs().max() < 1e-4


@pytest.mark.parametrize(("top_k", "top_p"), SETTINGS[1:4])
def test_a_draw_runs_on_tensors_that_have_no_values(top_k, top_p):
    drawn = draw(torch.empty(2, 60, device="meta"), [0, 0], 0.7, top_k, top_p)
    assert [x.shape for x in drawn] == [(2,)] * 3


def test_top_p_applies_to_what_top_k_left():
    def shares(top_k, top_p):
        logits = torch.tensor([0.2, 0.5, 0.3]).log().expand(1000, -1)
        return draw(logits, np.arange(1000) / 1000, 1.0, top_k, top_p)[0].bincount(minlength=3).tolist()

    assert shares(2, 1) == approx([0, 625, 375], abs=1) and shares(0, 0.6) == shares(2, 1)
    assert shares(2, 0.6) == [0, 1000, 0]


def test_a_search_that_lands_on_a_dropped_token_gives_a_kept_one():
    drawn = draw(torch.tensor([[0.2, 0.5, 0.3]]).log(), [1], 1.0, 2)  # 1 leads to token 0
    assert [x.item() for x in drawn] == approx([1, math.log(0.625), 2])


def sample(model, **settings):
    return decode.sample(model, PROMPTS, group_size=3, max_new_tokens=8, stop=["e"], **settings)


@pytest.mark.parametrize("way", ["eager", "graphs", "generate", "no_cache"])
def test_every_way_to_sample_draws_from_the_truncated_distribution(model_folder, capsys, way, device):
    folder = model_folder("qwen3" if way in ("eager", "graphs") else "bloom")
    model = loading.load_model(folder, torch.float32, device)
    engine = decode.engine(model, like_gpu=way == "graphs", compile=way == "graphs", batch_size=5)
    engine.use_cache = way != "no_cache"
    requests = [
        request
        for top_k, top_p in [(4, 1.0), (4, 0.7), (0, 0.7), (0, 1.0)]
        for request in decode.requests(
            PROMPTS, group_size=3, max_new_tokens=8, stop=["e"], temperature=1.5, top_k=top_k, top_p=top_p
        )
    ]
    # In the order of their prompts, so that every batch mixes settings.
    for request in decode.run(engine, sorted(requests, key=lambda request: request.prompt_ids)):
        top_k, top_p = request.params.top_k, request.params.top_p
        whole = textbook.distributions(plain(folder), request.prompt_ids + request.ids, 1.5).detach()
        expected = processed(whole[len(request.prompt_ids) - 1 :], top_k, top_p).log_softmax(-1)
        drawn = torch.searchsorted(expected.exp().cumsum(-1), torch.tensor(1 - request.uniforms[: len(expected), None]))
        assert request.ids == drawn[:, 0].tolist()
        assert request.logprobs == approx(expected.gather(1, drawn)[:, 0].tolist(), abs=1e-4)
        assert request.support_sizes == (expected.isfinite().sum(-1).tolist() if top_k or top_p < 1 else [])
    assert not re.search("sampler: (?!compiling, which)", capsys.readouterr().out)  # nothing fell back
    free, limited = (sample(engine, temperature=0, **more) for more in ({}, {"top_k": 2, "top_p": 0.5}))
    assert [(x.ids, x.logprobs, []) for x in free] == [(x.ids, x.logprobs, x.support_sizes) for x in limited]


@pytest.mark.parametrize(("top_k", "top_p"), [(3, 1.0), (0, 0.5), (3, 0.5)])
def test_truncation_does_not_hide_a_nan(model_folder, top_k, top_p):
    model = loading.load_model(model_folder(), torch.float32, tiny.CPU)
    model.lm_head.weight.data[3] = math.nan
    with pytest.raises(UserError, match="not finite"):
        sample(model, top_k=top_k, top_p=top_p)


@pytest.mark.parametrize("factors", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, -2, 3)])
def test_the_three_scores_and_their_gradient_equal_autograds(monkeypatch, factors):
    monkeypatch.setitem(lm_head.SORTED_LOGITS, "cpu", 12)
    torch.manual_seed(0)
    logits, temperature, targets = torch.randn(40, 15).requires_grad_(), torch.rand(40) + 0.5, torch.arange(40) % 15
    kept, weights = torch.randint(0, 18, (40,)), torch.randn(40)
    whole = (logits / temperature[:, None]).log_softmax(-1)
    expected = renormalised(whole, targets.tolist(), kept), -(whole.exp() * whole).sum(-1), whole[range(40), targets]
    found = lm_head.token_scores(logits, targets, temperature, kept)
    torch.testing.assert_close(found, expected)
    sums = (sum(f * x for f, x in zip(factors, three, strict=True) if f) @ weights for three in (found, expected))
    torch.testing.assert_close(*(torch.autograd.grad(x, logits) for x in sums))


def scored(model, record):
    """Of tokens 1 onwards: truncated and full log-probabilities, and entropies."""
    ids, mask = record["input_ids"], record["loss_mask"]
    whole = textbook.distributions(model, ids, 0.7, record.get("evictions"), record.get("pixels"))
    kept = [count * sampled for count, sampled in zip(record["kept_counts"] or [0] * len(ids), mask, strict=True)]
    return renormalised(whole, ids[1:], kept[1:]), whole[range(len(whole)), ids[1:]], -(whole.exp() * whole).sum(-1)


def truncated(model, records):
    """Group 1 was drawn from all tokens. The sampler's log-probabilities are off, so some clip."""
    rng = random.Random(0)
    for record in records:
        counts = [rng.choice([1, 2, 9, 20, 30, tiny.VOCAB]) for _ in record["input_ids"]]
        record["kept_counts"] = None if record["group_id"] == 1 else counts
        record["logprobs"] = [0.0] + [x + rng.gauss(0, 0.2) for x in scored(model, record)[0].tolist()]
        record["advantages"] = rng.gauss(0, 1)
    return records


def textbook_rows(model, start, frozen, records):
    for record in records:
        mask, row = torch.tensor(record["loss_mask"][1:]), SimpleNamespace(advantage=record["advantages"])
        row.new, row.full, row.entropy = (x[mask] for x in scored(model, record))
        with torch.no_grad():
            row.start, row.full_start, _ = (x[mask] for x in scored(start, record))
            row.frozen, row.old = scored(frozen, record)[1][mask], torch.tensor(record["logprobs"][1:])[mask]
        row.ratio, row.kl = (row.new - row.old).exp(), (row.frozen - row.full).exp() - (row.frozen - row.full) - 1
        yield row


def clipped(ratio, advantage):
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)


def grpo(r):
    return clipped(r.ratio, r.advantage) + 0.5 * r.kl


OWN = """
def mine(logprobs, start_logprobs, full_logprobs, full_start_logprobs, ref_logprobs):
    return logprobs * start_logprobs + full_logprobs.mean() * (full_start_logprobs - ref_logprobs)
def unaware(logprobs, ref_logprobs, **_):
    return logprobs - ref_logprobs
"""
OBJECTIVES = {
    "grpo": ({"entropy_coef": 0.1}, lambda r: grpo(r) - 0.1 * r.entropy),
    "whole_rows": ({"whole_rows": True}, grpo),
    "sequence": ({"ratio": "sequence"}, lambda r: clipped((r.new - r.old).mean().exp(), r.advantage) + 0.5 * r.kl),
    "importance_cap": (
        {"importance_cap": 1.1, "kl_coef": 0},
        lambda r: clipped((r.new - r.start).exp(), r.advantage) * (r.start - r.old).exp().clamp(max=1.1),
    ),
    "probability": (
        {"trust_region": "probability", "max_probability_shift": 0.02, "log_ratio_coef": 0.3, "kl_coef": 0},
        lambda r: (
            -r.ratio * r.advantage * ((r.new.exp() - r.old.exp()) * np.sign(r.advantage) <= 0.02)
            + 0.3 * (r.new - r.old) ** 2
        ),
    ),
    "sft": ({"primary": {"function": "sft"}}, lambda r: -r.full + 0.5 * r.kl),
    "opd": (
        {"primary": {"function": "opd"}, "teacher": "unread", "kl_coef": 0},
        lambda r: clipped(r.ratio, r.frozen - r.full_start),
    ),
    "own": (
        {"overlays": [{"function": "OWN:mine"}]},
        lambda r: grpo(r) + r.new * r.start + r.full.mean() * (r.full_start - r.frozen),
    ),
}


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def write(folder, records):
    stored = [{name: x for name, x in record.items() if name != "pixels"} for record in records]
    return [stepping.write_records(folder / FIRST_PART, stored)]


def check_updates(folder, tmp_path, records, objective, limits=LIMITS):
    """Two updates on one batch, the second from weights that have moved."""
    (tmp_path / "own.py").write_text(OWN)
    settings, formula = OBJECTIVES[objective]
    settings = json.loads(json.dumps({"kl_coef": 0.5} | settings).replace("OWN", str(tmp_path / "own.py")))
    config = Config(output_dir=tmp_path, model={"name": folder}, train={"segment_len": 9}, loss=settings)
    policy, base = (Policy(stepping.loaded(folder, role), torch.float32) for role in ("policy", "base"))
    start, later = stepping.twins(folder)
    batch, _ = stepping.read_batch(write(tmp_path, records), limits, config, 0, 1, tiny.CPU)
    stepping.score_frozen(base, base, batch, config)
    for model in (start, later):
        policy.model.load_state_dict(model.state_dict())
        tiny.zero_gradients(policy)
        metrics = stepping.add_gradient(policy, batch, config)
        rows = list(textbook_rows(model, start, plain(folder), records))
        loss = torch.cat([formula(row) for row in rows]).mean()
        found = {name: p.grad for name, p in policy.model.named_parameters()}
        assert textbook.relative_error(found, gradient(model, loss)) < 1e-4
        assert metrics["loss"] == approx(loss.item(), rel=1e-4)
        for name in ("kl", "entropy"):
            assert metrics[name] == approx(
                torch.cat([getattr(r, name) for r in rows]).mean().item(), rel=1e-3, abs=1e-6
            )
    return batch, metrics, rows


def some_records(folder):
    model = stepping.twins(folder)[0]
    return truncated(model, textbook.make_records(model, [(7, [1, 5, 12]), (2, [9, 8])], holes=True))


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_each_objective_has_the_textbooks_gradient_over_two_updates(model_folder, tmp_path, objective):
    records = [record for record in some_records(model_folder()) if any(record["loss_mask"])]
    batch, metrics, rows = check_updates(model_folder(), tmp_path, records, objective)
    counts = [np.compress(r["loss_mask"], r["kept_counts"]) for r in records if r["kept_counts"]]
    assert metrics["kept_tokens"] == approx(np.concatenate(counts).mean())
    exported = {tuple(x["input_ids"]): x for x in batch.token_table(True).to_pylist()}
    for record, row in zip(records, rows, strict=True):
        for name, expected in {"logprobs": row.start, "full_logprobs": row.full_start}.items():
            found = [x for x in exported[tuple(record["input_ids"])][name] if x is not None]
            assert found == approx(expected.tolist(), abs=1e-4)


def test_so_it_has_with_images_and_evictions(tmp_path):
    folder, images = str(pictured.save("qwen3_vl", tmp_path / "model")), (pictured.picture(0),)
    prompt, text = pictured.prompt(folder, images), textbook.make_records(plain(folder), [(4, [12])])
    ids, pixels = [*prompt, 5, 9, 6, 20], vision.load_processor(folder, {}).inputs(prompt, images)
    seeing = dict(input_ids=ids, loss_mask=[i >= len(prompt) for i in range(len(ids))], image_files=images)
    records = [text[0] | {"evictions": [{"at": 10, "start": 4, "count": 3}]}, text[0] | seeing | {"pixels": pixels}]
    limits = rollouts.Limits(0, 0, plain(folder).config.text_config.vocab_size, None, 1.0)
    check_updates(folder, tmp_path, truncated(textbook.nudged(folder), records), "grpo", limits)


def test_a_rank_without_truncated_rows_keeps_pace_with_one_that_has_them(model_folder, tmp_path):
    base = textbook.load(folder := model_folder())
    records = truncated(base, textbook.make_records(base, [(3, [5, 7]), (3, [4, 8])]))
    files = write(tmp_path / "out", records)
    batches = [stepping.read_batch(files, LIMITS, Config(model={"name": folder}), r, 2, tiny.CPU)[0] for r in (0, 1)]
    assert {batch.support_sizes is None for batch in batches} == {False, True}
    flags = ["--steps=1", "--train.optimizer=sgd", "--train.lr=1", "--train.max_grad_norm=0", "--loss.kl_coef=0.5"]
    tiny.script("train.py", tiny.write_config(tmp_path, folder), *flags, "--train.shard", ranks=2)
    after = textbook.load(tmp_path / "out" / "final")
    found = {name: (p - after.get_parameter(name)).detach() for name, p in base.named_parameters()}
    loss = torch.cat([grpo(row) for row in textbook_rows(base, base, base, records)]).mean()
    assert textbook.relative_error(found, gradient(base, loss)) < 1e-4
    assert tiny.read_metrics(tmp_path / "out")[0]["kept_tokens"] > 1


def test_unchanged_weights_give_ratio_one_over_turns_rewritten_rows_and_evictions(tmp_path):
    """And the trainer warns if the evictions are lost."""
    flags = ["--infer.top_k", 6, "--infer.top_p", 0.9, "--infer.prompts_per_step", 2, "--compaction.window_size", 6]
    config = chatty.write_config(tmp_path)
    assert "warning" not in tiny.run(config, *flags, "--compaction.stride", 2, "--train.segment_len", 48).stdout
    for step in tiny.read_metrics(tmp_path / "out"):
        assert step["mismatch_kl"] < 1e-9 and step["grad_norm"] > 0 and 2 < step["kept_tokens"] < 6
    assert step["kl"] > 0 and tiny.read_metrics(tmp_path / "out")[0]["kl"] < 1e-9 < step["evictions"]
    rows = pq.read_table(path := tmp_path / "out" / FIRST_PART).to_pylist()
    assert rollouts.metadata(path, "format_version") == 4 and len(rows) > len({row["episode_id"] for row in rows})
    assert all([count > 0 for count in row["kept_counts"]] == row["loss_mask"] for row in rows)
    assert any(len(rollouts.turns(row["loss_mask"])) > 1 for row in rows)
    assert "`kept_tokens`" in (tiny.ROOT / "docs" / "formats.md").read_text()

    lost = tmp_path / "lost" / FIRST_PART
    lost.parent.mkdir(parents=True)
    pq.write_table(pq.read_table(path).drop_columns("evictions"), lost)
    output = tiny.script("train.py", config, "--steps", 1, "--output_dir", tmp_path / "lost").stdout
    assert "mismatch, from step 0: The sampler and the trainer disagree" in output


def test_evaluation_has_settings_of_its_own(model_folder, tmp_path):
    def evaluate(*flags):
        engine, task, config = chatty.load(path, "--eval.path", tmp_path / "prompts.jsonl", *flags)
        evaluator = Evaluator(task, config)
        evaluator.play(tmp_path / "part.parquet", engine, infer.run_episode, 0, 1)
        return pq.read_table(tmp_path / "part.parquet").to_pylist(), evaluator.hash

    path, warm = tiny.write_config(tmp_path, model_folder()), ["--eval.temperature", 3]
    (tmp_path / "rewards.py").write_text("def count_a(completion_ids):\n    return [sum(x) for x in completion_ids]\n")
    greedy, free = evaluate(), evaluate(*warm)
    assert evaluate(*warm, "--infer.top_k", 1) == free
    for flags in (["--eval.top_k", 1], ["--eval.top_p", 0.001]):
        scores, measure = evaluate(*warm, *flags)
        assert scores == greedy[0] != free[0] and measure != free[1]


def test_a_term_that_would_compare_truncated_with_full_is_refused(tmp_path):
    def check(name, **infer):
        loss = {"overlays": [{"function": f"{tmp_path}/own.py:{name}"}]}
        loss_terms.check_sources(Config(model={"name": "x"}, loss=loss, infer=infer))

    (tmp_path / "own.py").write_text(OWN)
    check("unaware")
    check("mine", top_p=0.9)
    with pytest.raises(UserError, match=r"unaware takes ref_logprobs.*full_logprobs"):
        check("unaware", top_p=0.9)


GOOD = {"input_ids": [1, 2, 3], "prompt_len": 2, "advantages": 1.0}


def read(tmp_path, record, metadata=None, **loss):
    """As another program writes it. With no metadata, it is of format 4 if that can hold it."""
    path, rows = tmp_path / "part.parquet", [dict.fromkeys(record) | GOOD, GOOD | record]
    if metadata is None and isinstance(record["kept_counts"], list):
        metadata = {"format_version": 4}
    pq.write_table(pa.Table.from_pylist(rows, metadata={k: str(v) for k, v in (metadata or {}).items()}), path)
    return stepping.read_batch([path], LIMITS, Config(model={"name": "x"}, loss=loss), 0, 1, tiny.CPU)[0]


@pytest.mark.parametrize(
    ("counts", "cause"),
    [([0, 1], "has 2 entries for 3"), *(([0, 0, x], "is null or outside 0 to") for x in (None, -1, tiny.VOCAB + 1))],
)
def test_bad_counts_are_named_with_their_row(tmp_path, counts, cause):
    with pytest.raises(UserError, match=f"part.parquet, row 1: kept_counts {cause}"):
        read(tmp_path, {"kept_counts": counts})


def test_counts_hold_at_masked_in_tokens_alone_and_beside_process_rewards(tmp_path):
    record = {"kept_counts": [None, -7, 5], "scores_by_token": [0.0, 0.0, 1.0]}
    assert read(tmp_path, record, overlays=[{"function": "sft", "mask": "all"}]).support_sizes.tolist() == [0, 0, 0, 5]
    with pytest.raises(UserError, match='"kept_counts" holds string'):
        read(tmp_path, {"kept_counts": "many"}, {"format_version": 4})


@pytest.mark.parametrize(("value", "version"), [([0, 0, 2], 1), ([3], 3), (3, None)])
def test_in_an_older_format_a_column_of_that_name_is_the_users_own(tmp_path, value, version):
    (tmp_path / "own.py").write_text(
        "import numpy\ndef weight(sample, group):\n    return numpy.sum(sample.get('kept_counts', 1))\n"
    )
    stored = {"kept_counts": value}, version and {"format_version": version}
    batch = read(tmp_path, *stored, primary={"weight": f"{tmp_path}/own.py:weight"})
    assert batch.support_sizes is None and batch.weights.tolist() == [[1, np.sum(value)]]
    assert read(tmp_path, *stored).support_sizes is None

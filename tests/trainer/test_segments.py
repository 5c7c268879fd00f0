"""The trainer's fast path, from parquet to `.grad`, against the textbook."""

import pytest
import torch
from hypothesis import assume, given, settings, strategies as st

from flatgrpo.config import Config
from flatgrpo.model import attention, lm_head, loading
from flatgrpo.trainer import attention as tree_attention
from flatgrpo.trainer.policy import Policy

import textbook
import tiny
from stepping import check, read, trained, twins

GROUPS = [(7, [1, 5, 12, 3]), (1, [4, 2]), (13, [20, 1, 9]), (3, [6])]


@pytest.mark.parametrize("segment_len", [2048, 30, 5])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_gradient_equals_the_textbooks(model_folder, architecture, segment_len):
    folder = model_folder(architecture)
    metrics = check(folder, textbook.make_records(twins(folder)[0], GROUPS), segment_len)
    assert metrics["clip_frac"] > 0 and metrics["kl"] > 0


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_only_models_that_need_it_fall_back_and_say_so(model_folder, architecture, capsys):
    for dtype in (torch.float32, torch.bfloat16):
        model = loading.load_model(model_folder(architecture), dtype, tiny.CPU)
        assert attention.on_fast_path(model) == (architecture in tiny.SHARED)
        assert ("plain forward" in capsys.readouterr().out) == (architecture in tiny.PLAIN)


def test_an_output_step_that_we_would_get_wrong_is_noticed(tmp_path, capsys):
    tiny.save_model("llama", tmp_path)
    config = loading.load_model_config(str(tmp_path))
    config.logit_scale = 0.9  # Llama ignores it
    config.save_pretrained(tmp_path)
    assert not attention.on_fast_path(loading.load_model(str(tmp_path), torch.float32, tiny.CPU))
    assert "off by 10.00%" in capsys.readouterr().out


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3", "gemma2"])
@settings(max_examples=6)  # test_prefix_tree.py has many more shapes
@given(
    groups=st.lists(
        st.tuples(st.integers(1, 14), st.lists(st.integers(1, 14), min_size=1, max_size=4)), min_size=1, max_size=3
    ),
    segment_len=st.integers(1, 60),
    holes=st.booleans(),
)
def test_any_shape_of_batch_gives_the_textbooks_gradient(model_folder, architecture, groups, segment_len, holes):
    folder = model_folder(architecture)
    records = textbook.make_records(twins(folder)[0], groups, holes=holes)
    assume(any(any(record["loss_mask"]) for record in records))
    check(folder, records, segment_len)


@pytest.mark.parametrize("architecture", ["phi", "gemma2"])
def test_small_chunks_and_attention_blocks_change_nothing(model_folder, monkeypatch, architecture):
    monkeypatch.setitem(lm_head.CHUNK_LOGITS, "cpu", 3 * tiny.VOCAB)
    monkeypatch.setattr(tree_attention, "BLOCK_TOKENS", 7)
    folder = model_folder(architecture)
    for segment_len in (2048, 25):
        check(folder, textbook.make_records(twins(folder)[0], GROUPS), segment_len)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3"])
def test_a_position_that_is_off_by_one_would_be_caught(model_folder, monkeypatch, architecture):
    right = attention.hidden_states
    folder = model_folder(architecture)
    records = textbook.make_records(twins(folder)[0], GROUPS)
    monkeypatch.setattr(attention, "hidden_states", lambda m, t, p, *rest: right(m, t, p + (p > 10), *rest))
    gradient, _ = trained(folder, records, 2048)
    assert textbook.relative_error(gradient, textbook.gradient(*twins(folder), records)) > 1e-2


def test_rows_without_signal_are_skipped_but_count_and_invalid_rows_do_not(model_folder):
    folder = model_folder()
    records = textbook.make_records(twins(folder)[0], [(4, [3, 5]), (6, [7, 2]), (2, [1, 4, 9])])
    for record in records:
        if record["group_id"] == 1:
            record["reward"] = 0.3
        if len(record["input_ids"]) == 2 + 9:
            record["reward"] = None
    assert check(folder, records, 2048, kl_coef=0)["scored_tokens"] == 3 + 5 + 1 + 4
    assert check(folder, records, 2048, kl_coef=0.04)["scored_tokens"] == 3 + 5 + 7 + 2 + 1 + 4


@pytest.mark.parametrize("segment_len", [2048, 2])
def test_entropy_covers_each_token_once_at_its_temperature(model_folder, segment_len):
    folder = model_folder("gemma2")
    model = twins(folder)[0]
    records = textbook.make_records(model, GROUPS, holes=True)
    rows = [textbook.distributions(model, r["input_ids"], 0.7)[torch.tensor(r["loss_mask"][1:])] for r in records]
    expected = torch.distributions.Categorical(logits=torch.cat(rows)).entropy().mean().item()
    assert trained(folder, records, segment_len)[1]["entropy"] == pytest.approx(expected, rel=1e-5)


def test_the_entropy_has_autograds_gradient_even_beside_impossible_tokens():
    logits = torch.randn(3, 6, generator=torch.Generator().manual_seed(0))
    logits[:, 5] = -torch.inf
    logits.requires_grad_()
    targets, temperature, factors = torch.tensor([0, 4, 2]), torch.tensor([0.5, 1, 2]), torch.tensor([1.0, -2, 3])
    plain = torch.distributions.Categorical(logits=logits[:, :5] / temperature[:, None])
    for mix in (lambda logprobs, entropy: logprobs + entropy, lambda logprobs, _: logprobs, lambda _, entropy: entropy):
        expected = torch.autograd.grad(
            mix(plain.log_prob(targets), plain.entropy()) @ factors, logits, retain_graph=True
        )
        found = torch.autograd.grad(mix(*lm_head.token_scores(logits, targets, temperature)) @ factors, logits)
        torch.testing.assert_close(found, expected)


def test_mismatch_is_measured_only_where_the_sampler_gave_logprobs(model_folder):
    first, second = textbook.make_records(twins(model_folder())[0], [(3, [6, 6])])
    second["logprobs"] = None
    gap = (textbook.logprobs(twins(model_folder())[0], first["input_ids"], 0.7) - torch.tensor(first["logprobs"]))[3:]
    expected = (gap.exp() - gap - 1).mean().item()
    assert trained(model_folder(), [first, second], 2048)[1]["mismatch_kl"] == pytest.approx(expected, rel=1e-3)
    assert trained(model_folder(), [second], 2048)[1]["mismatch_kl"] is None


@pytest.mark.parametrize("segment_len", [2048, 9])
def test_bfloat16_compute_gives_float32_gradients_close_to_the_textbooks(model_folder, segment_len, device):
    folder = model_folder("qwen3")
    records = textbook.make_records(twins(folder)[0], GROUPS)
    for record in records:  # on-policy, so that rounding moves no token across the clip's edge
        record["logprobs"] = textbook.logprobs(twins(folder)[0], record["input_ids"], 0.7).tolist()
    expected = textbook.gradient(*twins(folder), records)
    records = [record | {"logprobs": None} for record in records]
    gradient, _ = trained(folder, records, segment_len, dtype=torch.bfloat16, device=device)
    assert {g.dtype for g in gradient.values()} == {torch.float32}
    assert 1e-4 < textbook.relative_error(gradient, expected) < 0.1


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_in_bfloat16_the_untrained_policy_is_exactly_its_reference(model_folder, architecture):
    folder = model_folder(architecture)
    batch = read(textbook.make_records(twins(folder)[0], GROUPS), Config(model={"name": folder}))
    master, copy = (loading.load_model(folder, dtype, tiny.CPU) for dtype in (torch.float32, torch.bfloat16))
    scores = [Policy(model, torch.bfloat16).logprobs(batch, 2048) for model in (master, copy)]
    assert torch.equal(*scores)


@pytest.mark.cuda
@pytest.mark.parametrize("architecture", tiny.SHARED)
def test_gradient_on_cuda_equals_the_textbooks(model_folder, architecture):
    folder = model_folder(architecture)
    for segment_len in (2048, 5):
        check(folder, textbook.make_records(twins(folder)[0], GROUPS), segment_len, device=torch.device("cuda"))

import math
import statistics

import pytest
import torch
from hypothesis import given, strategies as st
from pytest import approx

from loss import group_advantages, grpo_loss, kl_divergence

import tiny

T = torch.tensor


def test_importing_loss_adds_no_module_to_torch():
    code = "import sys, torch; before = set(sys.modules); import loss; print(set(sys.modules) - before)"
    assert tiny.python("-c", code).stdout.strip().endswith("{'loss'}")


def test_kl_is_k3_of_the_clamped_gap():
    assert kl_divergence(T([-1.0, -2.0]), T([-2.0, -1.0])).tolist() == approx([1 / math.e, math.e - 2])
    assert kl_divergence(T([-200.0]), T([-1.0]), clamp=2).item() == approx(math.e**2 - 3)
    assert kl_divergence(T([-31.0]), T([-1.0]), clamp=None).item() == approx(math.exp(30) - 31)


@pytest.mark.parametrize(
    ("ratio", "advantage", "value", "slope"),
    [(1.5, 2, -2.6, 0), (1.5, -2, 3, 3), (0.5, 2, -1, -1), (0.5, -2, 1.8, 0), (1.1, 2, -2.2, -2.2), (1, 2, -2, -2)],
)
def test_clipping_stops_only_moves_in_the_advantages_direction(ratio, advantage, value, slope):
    logprobs = T([[math.log(ratio) - 1]], requires_grad=True)
    loss, metrics = grpo_loss(logprobs, T([[-1.0]]), T([advantage]), T([[1]]), clip_low=0.1, clip_high=0.3)
    loss.backward()
    assert (loss.item(), logprobs.grad.item()) == approx((value, slope))
    assert metrics["clip_frac"] == (slope == 0)
    assert metrics["mismatch_kl"].item() == approx(ratio - math.log(ratio) - 1, abs=1e-6)


def test_on_policy_gradient_is_reinforce_plus_kl():
    logprobs = T([[-1.0, -2.0]], dtype=torch.float64, requires_grad=True)
    loss, _ = grpo_loss(logprobs, None, T([[3.0, 1.0]]), T([[1, 1]]), T([[-1.0, -1.0]]), kl_coef=0.5)
    loss.backward()
    assert loss.dtype == torch.float64
    assert logprobs.grad[0].tolist() == approx([-3 / 2, (-1 + 0.5 * (1 - math.e)) / 2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_any_gap_up_to_1000_stays_finite(dtype):
    values = T([0.0, -1, -12, -19.9, -20.1, -89, -200, -1000])
    new, old, ref, advantages = torch.cartesian_prod(values, values, values, T([-5.0, 0, 5])).to(dtype).T[:, None]
    new = new.clone().requires_grad_()
    loss, metrics = grpo_loss(new, old, advantages, torch.ones_like(new), ref, normalizer=1)
    loss.backward()
    assert loss.isfinite() and all(value.isfinite() for value in metrics.values())
    assert dtype == torch.float16 or new.grad.isfinite().all()


@pytest.mark.parametrize("junk", [-1e10, math.inf, -math.inf, math.nan])
def test_what_lies_under_the_mask_changes_nothing(junk):
    mask = T([[True, False, True], [False, False, False]])

    def results(filling):
        new, old, advantages, ref = torch.where(mask, -torch.linspace(0.1, 3, 24).view(4, 2, 3), filling)
        loss, metrics = grpo_loss(new.requires_grad_(), old, advantages, mask, ref)
        return loss.item(), {k: v.item() for k, v in metrics.items()}, torch.autograd.grad(loss, new)[0].tolist()

    assert results(junk) == results(0.0)


def test_the_denominator_is_the_kept_tokens():
    zeros = torch.zeros(1, 10)
    assert grpo_loss(zeros, None, T([-1.0]), torch.arange(10)[None] < 6)[0] == 1
    assert grpo_loss(zeros, None, T([-1.0]), zeros)[0] == 0
    assert grpo_loss(zeros, None, T([-1.0]), zeros, normalizer=0)[0] == 0


def test_micro_batches_add_up_to_the_token_mean():
    one = grpo_loss(torch.zeros(1, 1), None, T([-4.0]), torch.ones(1, 1), normalizer=4)[0]
    three = grpo_loss(torch.zeros(1, 3), None, T([0.0]), torch.ones(1, 3), normalizer=4)[0]
    assert one + three == 1


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match="mask has shape"):
        grpo_loss(torch.zeros(2, 3), None, torch.zeros(2), torch.ones(1, 3))


def test_known_advantages():
    assert group_advantages([0.7, None, None], [0, 0, 0]).tolist() == [0, 0, 0]
    assert group_advantages(T([0.3] * 8), T([0] * 8)).tolist() == [0] * 8
    assert group_advantages([0.3] * 7 + [0.9], [0] * 8).tolist() == approx([-0.354] * 7 + [2.475], abs=1e-3)
    assert group_advantages([1, 0, None, 1], [0] * 4, scale="none").tolist() == approx([1 / 3, -2 / 3, 0, 1 / 3])
    assert group_advantages([1, 0, 0, 0], [0] * 4, scale="mean").tolist() == approx([3, -1, -1, -1], abs=1e-4)
    assert group_advantages([], []).tolist() == []


def test_leave_one_out_counts_only_valid_peers():
    found = group_advantages(T([1, 0, math.inf, 1]), T([0] * 4), T([1, 1, 0, 1]), "leave_one_out", "none")
    assert found.tolist() == approx([0.5, -1, 0, 0.5])


@given(
    st.lists(st.tuples(st.sampled_from([None, 0.0, 0.3, 1.0, -2.5]), st.sampled_from([-4, 7, 2**40])), max_size=14),
    st.sampled_from(["mean", "leave_one_out"]),
    st.sampled_from(["group", "batch", "mean", "none"]),
)
def test_advantages_equal_a_loop_over_samples(samples, baseline, scale):
    expected = []
    for index, (reward, group) in enumerate(samples):
        peers = [r for i, (r, g) in enumerate(samples) if g == group and r is not None and i != index]
        if reward is None or set(peers) <= {reward}:
            expected.append(0)
            continue
        centre = statistics.mean(peers if baseline == "leave_one_out" else [*peers, reward])
        spread = statistics.stdev([*peers, reward] if scale == "group" else [r for r, _ in samples if r is not None])
        if scale == "mean":
            spread = statistics.mean(map(abs, [*peers, reward]))
        expected.append((reward - centre) / (1 if scale == "none" else spread + 1e-6))
    found = group_advantages([r for r, _ in samples], [g for _, g in samples], baseline=baseline, scale=scale)
    assert found.tolist() == approx(expected, abs=1e-6)


def value_and_slopes(probabilities, sampler, advantages, **settings):
    logprobs = T(probabilities, dtype=torch.float64).log().requires_grad_()
    loss, metrics = grpo_loss(logprobs, T(sampler).log(), T(advantages), logprobs.isfinite(), **settings)
    loss.backward()
    return loss.item(), logprobs.grad.flatten().tolist(), metrics["clip_frac"].item()


@pytest.mark.parametrize(
    ("settings", "p", "sampler", "advantage", "value", "slope", "acted"),
    [
        (dict(trust_region="none"), 0.6, 0.2, 2, -6, -6, 0),
        (dict(trust_region="clamp"), 0.6, 0.2, 2, -2.4 * math.log(0.6), -2.4, 1),
        (dict(trust_region="clamp"), 0.1, 0.2, 2, -1.6 * math.log(0.1), -1.6, 1),
        (dict(trust_region="clamp", clip_low=1), 0.1, 0.2, -2, math.log(0.1), 1, 0),
        (dict(trust_region="probability"), 0.6, 0.3, 2, 0, 0, 1),
        (dict(trust_region="probability"), 0.6, 0.3, -2, 4, 4, 0),
        (dict(trust_region="probability"), 0.3, 0.6, -2, 0, 0, 1),
        (dict(trust_region="probability"), 0.3, 0.6, 2, -1, -1, 0),
        (dict(trust_region="probability"), 0.1, 0.01, 2, -20, -20, 0),  # a large ratio, but a small shift
        (dict(trust_region="probability", log_ratio_coef=0.5), 0.6, 0.3, 2, math.log(2) ** 2 / 2, math.log(2), 1),
        (dict(importance_cap=2), 0.6, 0.2, 2, -4, -4, 0),  # the ratio is 1, and the correction min(3, 2)
        (dict(importance_cap=2), 0.1, 0.2, 2, -1, -1, 0),
        (dict(importance_cap=2, start_logprobs=T([[0.3]]).log()), 0.33, 0.2, 2, -3.3, -3.3, 0),
        (dict(importance_cap=2, start_logprobs=T([[0.3]]).log()), 0.6, 0.2, 2, -3.6, 0, 1),
        (dict(ref_logprobs=T([[0.4]]).log(), kl_coef=1, kl_cap=0.5), 0.2, 0.2, 0, 1 - math.log(2), -1, 0),
        (dict(ref_logprobs=T([[0.8]]).log(), kl_coef=1, kl_cap=0.5), 0.2, 0.2, 0, 0.5, 0, 0),
        (dict(entropy=T([[3.0]]), entropy_coef=0.1), 0.2, 0.2, 0, -0.3, 0, 0),
    ],
)
def test_one_token_has_the_loss_and_slope_worked_out_by_hand(settings, p, sampler, advantage, value, slope, acted):
    loss, (found,), clip_frac = value_and_slopes([[p]], [[sampler]], [advantage], **settings)
    assert (loss, found, clip_frac) == approx((value, slope, acted), abs=1e-5)


def test_a_sequence_ratio_is_the_geometric_mean_and_is_clipped_whole():
    # The tokens' ratios are 4 and 1/4, whose mean is 1; and 4 and 1, whose mean is 2.
    p, sampler = [[0.8, 0.1, 0.0], [0.8, 0.5, 0.0]], [[0.2, 0.4, 0.5], [0.2, 0.5, 0.5]]
    loss, slopes, clip_frac = value_and_slopes(p, sampler, [3, 1], ratio="sequence", normalize="sequence")
    assert (loss, clip_frac) == approx((-(3 + 1.2) / 2, 0.5)) and slopes == approx([-0.75, -0.75, 0, 0, 0, 0])


@pytest.mark.parametrize(("normalize", "value"), [("token", 10 / 4), ("sequence", (4 + 2) / 2), ("constant", 10 / 8)])
def test_each_normalisation_has_its_denominator_and_ignores_empty_rows(normalize, value):
    p = [[0.5, 0, 0, 0], [0.5, 0.5, 0.5, 0], [0, 0, 0, 0]]
    assert value_and_slopes(p, p, [-4, -2, 9], normalize=normalize)[0] == approx(value)


@pytest.mark.parametrize("key", ["ratio", "trust_region", "normalize"])
def test_an_unknown_choice_is_refused(key):
    with pytest.raises(ValueError, match=f"{key} is 'tokens'"):
        value_and_slopes([[0.5]], [[0.5]], [1], **{key: "tokens"})

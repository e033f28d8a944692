"""The losses against their textbook formulas."""

import numpy as np
import pytest
import torch
from scipy.special import expit, huber, log_expit, log_softmax, rel_entr

from fuzzer.refs.catalogue import class_losses, losses
from tests.refs.drawn import calls, drawn_calls

OPS = {op.name: op for op in (*losses.ops.ops, *class_losses.ops.ops)}


def arrays(call):
    return {name: v.numpy() if torch.is_tensor(v) else v for name, v in call.items()}


def bernoulli(p, t, pos_weight=None, **_):
    return -(1 if pos_weight is None else pos_weight) * t * np.log(p) - (1 - t) * np.log(1 - p)


PER_ELEMENT = {
    "mse_loss": lambda x, t, **_: (x - t) ** 2,
    "l1_loss": lambda x, t, **_: abs(x - t),
    "smooth_l1_loss": lambda x, t, beta, **_: huber(beta, x - t) / beta if beta else abs(x - t),
    "huber_loss": lambda x, t, delta, **_: huber(delta, x - t),
    "binary_cross_entropy": bernoulli,
    "binary_cross_entropy_with_logits": lambda x, t, **rest: bernoulli(expit(x), t, **rest),
    "kl_div": lambda x, t, log_target, **_: rel_entr(np.exp(t) if log_target else t, np.exp(x)),
    "soft_margin_loss": lambda x, t, **_: np.log(1 + np.exp(-t * x)),
}


@np.errstate(invalid="ignore")
def reduced(each, reduction, count):
    if reduction == "none":
        return each
    return each.sum() / {"sum": 1, "mean": count, "batchmean": (*each.shape, 1)[0]}[reduction]


@pytest.mark.parametrize("name", [op.name for op in losses.ops.ops])
def test_elementwise_loss_matches_numpy(name):
    for call in calls(OPS[name], 60):
        rest = arrays(call)
        each = PER_ELEMENT[name](rest.pop("input"), rest.pop("target"), **rest)
        each = np.asarray(each if rest.get("weight") is None else each * rest["weight"])
        expected = reduced(each, call["reduction"], each.size)
        got = OPS[name].reference(**call).numpy()
        np.testing.assert_allclose(got, expected, atol=1e-11, strict=True)


def class_loss(normalize, input, target, weight, ignore_index, reduction, label_smoothing=0, **_):
    each, total_weight = np.zeros(target.shape), 0
    for index, label in np.ndenumerate(target):
        if label != ignore_index:
            log_p = normalize(input[*index[:1], :, *index[1:]])
            weights = np.ones(len(log_p)) if weight is None else weight
            wanted = np.full(len(log_p), label_smoothing / len(log_p))
            wanted[label] += 1 - label_smoothing
            each[index] = -(wanted * weights) @ log_p
            total_weight += weights[label]
    return reduced(each, reduction, total_weight)


@pytest.mark.parametrize(
    ("name", "normalize"), [("nll_loss", np.asarray), ("cross_entropy", log_softmax)]
)
def test_class_loss_matches_a_loop(name, normalize):
    for call in calls(OPS[name], 100):
        got, expected = OPS[name].reference(**call).numpy(), class_loss(normalize, **arrays(call))
        np.testing.assert_allclose(got, expected, atol=1e-11, strict=True)


def test_targets_leave_the_classes_only_for_a_kernel_that_takes_ignore_index():
    def lowest(never):
        drawn = drawn_calls(OPS["cross_entropy"], 100, never=never)
        return min(call["target"].numpy().min(initial=0) for _, call in drawn)

    assert (lowest(()), lowest(["ignore_index"])) == (-100, 0)


def loss_and_gradient(name, x, target):
    x = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    loss = OPS[name].reference(x, target, reduction="none")
    return loss.detach().numpy(), torch.autograd.grad(loss.sum(), x)[0].numpy()


def test_logistic_loss_is_accurate_in_both_tails():
    x = np.array([-800, -60, 0, 60, 800.0])
    got = loss_and_gradient("binary_cross_entropy_with_logits", x, torch.ones(5).double())
    np.testing.assert_allclose(got, (-log_expit(x), -expit(-x)), rtol=1e-14)


def test_binary_cross_entropy_clamps_as_torch_documents():
    got = loss_and_gradient("binary_cross_entropy", [0, 1, 0], torch.tensor([1, 0, 0]).double())
    np.testing.assert_allclose(got, ([100, 100, 0], [-1e12, 1e12, 0]))


def test_a_masked_class_has_no_share_in_cross_entropy():
    loss, gradient = loss_and_gradient("cross_entropy", [3, -np.inf, 3], torch.tensor(0))
    np.testing.assert_allclose([loss, *gradient], [np.log(2), -0.5, 0, 0.5])


def admitted(name, result, got, expected, **inputs):
    op, got = OPS[name], np.array(got, float)
    inputs = op.defaults | {key: np.array(value) for key, value in inputs.items()}
    fact = op.facts.admits or op.facts.excuses
    right = fact({result: got}, {result: np.full_like(got, expected)}, inputs)
    return np.broadcast_to(right.get(result, False), got.shape).tolist()


def test_l1_takes_any_slope_up_to_one_but_only_at_its_kink():
    call = {"input": [1, 1, 1, 2], "target": [1, 1, 1, 1], "grad_output": 8.0}
    got = [-2, 1, 3, 1]
    assert admitted("l1_loss", "grad_input", got, 0, **call) == [True, True, False, False]
    assert not any(admitted("smooth_l1_loss", "grad_input", got, 0, **call))


def test_only_a_clamped_gradient_may_differ_and_not_in_sign():
    call = {"input": [1e-20, 1e-20, 1e-20, 0, 1e-3], "target": [1] * 5}
    got = [-1e20, 1, np.nan, -np.inf, -1]
    right = admitted("binary_cross_entropy", "grad_input", got, -1e12, **call)
    assert right == [True, False, False, False, False]


def test_only_a_mean_over_no_samples_may_be_zero():
    assert admitted("cross_entropy", "output", 0, np.nan, target=[-100, -100])
    assert not admitted("cross_entropy", "output", 1, np.nan, target=[-100, -100])
    assert not admitted("cross_entropy", "output", 0, np.nan, target=[-100, 0])

"""Every differentiation mode matches torch.nn, or a Python loop over the cell."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jvp, vmap
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gatework as gw
from tests.pytorch.layer_fixtures import (
    INPUT_SIZE,
    LAYER_KINDS,
    ReferenceLoop,
    assert_trees_close,
    make_layer_pair,
)

X = torch.randn(4, 3, INPUT_SIZE, generator=torch.Generator().manual_seed(0))
ignore_functional_fallback = pytest.mark.filterwarnings("ignore:.*forward-mode differentiation is active")


def compute_loss(results):
    return sum(t.square().sum() for t in tree_leaves(results))


def compute_gradients(loss, layer, x, **options):
    return torch.autograd.grad(loss, [x, *layer.parameters()], **options)


def backward_in_eval_mode(layer, x):
    return compute_gradients(compute_loss(layer.eval()(x)), layer, x)


def backward_with_retain_graph(layer, x):
    y, state = layer(x)
    return [compute_gradients(compute_loss(part), layer, x, retain_graph=True) for part in (y, state, y)]


def backward_through_multiple_calls(layer, x):
    y, state = layer(x)
    return compute_gradients(compute_loss((y, layer(2 * x, state), layer(x[:2]))), layer, x)


def backward_with_checkpoint(layer, x):
    return compute_gradients(compute_loss(checkpoint(layer, x, use_reentrant=False)), layer, x)


def backward_with_reentrant_checkpoint(layer, x):
    compute_loss(checkpoint(lambda x: layer(x)[0], x, use_reentrant=True)).backward()
    return x.grad, [p.grad for p in layer.parameters()]


def backward_with_saved_tensor_hooks(layer, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().double().clone(), lambda t: t.to(x)):
        return compute_gradients(compute_loss(layer(x)), layer, x)


def backward_twice(layer, x):
    return compute_gradients(
        compute_loss(compute_gradients(compute_loss(layer(x)), layer, x, create_graph=True)), layer, x
    )


def compute_vectorized_jacobian(layer, x):
    return torch.autograd.functional.jacobian(lambda x: layer(x)[0][-1, 0], x, vectorize=True)


def apply_func_grad(layer, x):
    return grad(lambda p: compute_loss(functional_call(layer, p, (x,))))(dict(layer.named_parameters()))


def apply_func_jvp(layer, x):
    return jvp(layer, (x,), (x.cos(),))


def apply_forward_ad(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos()))[0]).tangent


def backward_with_functional_call(layer, x):
    weights = {name: 2 * p for name, p in layer.named_parameters()}
    return compute_gradients(compute_loss(functional_call(layer, weights, (x,))), layer, x), layer(x)


def backward_after_inference_mode(layer, x):
    with torch.inference_mode():
        results = [layer(x) for _ in range(3)]
    return results, compute_gradients(compute_loss(layer(x)), layer, x)


DIFFERENTIATION_MODES = [
    backward_in_eval_mode,
    backward_with_retain_graph,
    backward_through_multiple_calls,
    backward_with_checkpoint,
    backward_with_reentrant_checkpoint,
    backward_with_saved_tensor_hooks,
    backward_twice,
    compute_vectorized_jacobian,
    apply_func_grad,
    apply_func_jvp,
    apply_forward_ad,
    backward_with_functional_call,
    backward_after_inference_mode,
]


@ignore_functional_fallback
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:`torch.jit.script`:FutureWarning")
@pytest.mark.parametrize("kind", LAYER_KINDS)
@pytest.mark.parametrize("differentiate", DIFFERENTIATION_MODES)
def test_differentiation_mode_matches_float64_reference(differentiate, kind):
    gw_layer, torch_layer = make_layer_pair(kind)
    for _ in range(3):  # populate the call cache, whose guards must detect the mode
        gw_layer(X.clone().requires_grad_())
    assert_trees_close(
        differentiate(gw_layer, X.clone().requires_grad_()),
        differentiate(torch_layer, X.double().requires_grad_()),
    )


@ignore_functional_fallback
@pytest.mark.parametrize("kind", [kind for kind in LAYER_KINDS if kind != "lstm cell"])  # it has no vmap rule
def test_vmap_computes_per_sample_gradients(kind):
    gw_layer, torch_layer = make_layer_pair(kind)
    samples = X.transpose(0, 1).unsqueeze(2)
    actual = vmap(lambda x: apply_func_grad(gw_layer, x))(samples)
    per_sample_grads = [apply_func_grad(torch_layer, x.double()) for x in samples]
    assert_trees_close(
        actual, {name: torch.stack([grads[name] for grads in per_sample_grads]) for name in actual}
    )


def test_backward_works_without_saved_tensors():
    class CumulativeSumCell(nn.Module):
        def forward(self, x, h):
            return x if h is None else h + x

    x = X.clone().requires_grad_()
    with gw.backend("cpu"):
        actual = torch.autograd.grad(compute_loss(gw.Recurrent(CumulativeSumCell())(x, x[0])), x)
    assert_trees_close(
        actual, torch.autograd.grad(compute_loss(ReferenceLoop(CumulativeSumCell())(x, x[0])), x)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda w: w.detach().mul_(2), "inplace"), (lambda w: setattr(w, "data", w.data[:1].clone()), "shape")],
)
def test_backward_raises_after_weight_modification(change, message):
    layer = make_layer_pair("gru")[0]
    loss = compute_loss(layer(X))
    change(layer.weight_hh_l0)
    with pytest.raises(RuntimeError, match=message):
        loss.backward()

"""Run PyTorch's `module_db` samples and error cases for RNN, GRU and LSTM."""

import copy

import pytest
import torch
from torch import nn
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

import gatework as gw

MODULE_INFOS = {
    info.module_cls.__name__: info for info in module_db if info.module_cls in (nn.RNN, nn.GRU, nn.LSTM)
}
SAMPLE_OPTIONS = {"device": "cpu", "dtype": torch.float32, "requires_grad": True, "training": True}


def run_forward_and_backward(layer, forward_input):
    outputs = [
        t
        for t in tree_leaves(layer(*forward_input.args, **forward_input.kwargs))
        if t is not None and t.requires_grad
    ]
    return outputs, torch.autograd.grad(sum(t.square().sum() for t in outputs), list(layer.parameters()))


def check_samples(name):
    info = MODULE_INFOS[name]
    samples = info.module_inputs_func(info, **SAMPLE_OPTIONS)
    assert samples
    for sample in samples:
        constructor_input = sample.constructor_input
        torch_layer, gw_layer = (
            getattr(library, name)(*constructor_input.args, **constructor_input.kwargs)
            for library in (nn, gw)
        )
        gw_layer.load_state_dict(torch_layer.state_dict())
        expected = run_forward_and_backward(torch_layer, sample.forward_input)
        with gw.backend("cpu"):
            for layer in gw_layer, gw.accelerate(copy.deepcopy(torch_layer)):
                torch.testing.assert_close(
                    run_forward_and_backward(layer, sample.forward_input), expected, rtol=1e-4, atol=1e-4
                )


def check_errors(name):
    info = MODULE_INFOS[name]
    cases = info.module_error_inputs_func(info, **SAMPLE_OPTIONS)
    assert cases
    for case in cases:
        constructor_input, forward_input = (
            case.module_error_input.constructor_input,
            case.module_error_input.forward_input,
        )
        with pytest.raises(case.error_type, match=case.error_regex):
            getattr(gw, name)(*constructor_input.args, **constructor_input.kwargs)(
                *forward_input.args, **forward_input.kwargs
            )

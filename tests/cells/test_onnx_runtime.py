"""The fused built-in cells against ONNX Runtime's own LSTM and GRU, with random weights."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper

import gatework as gw

STEP_COUNT, INPUT_SIZE, HIDDEN_SIZE, LENGTHS = 7, 5, 19, [3, 7, 1, 6]


def stack_directions(layer, name):
    return np.stack([getattr(layer, f"{name}_l0{suffix}").detach().numpy() for suffix in ("", "_reverse")])


def make_onnx_weights(layer, gate_order, onnx_gate_order):
    """W, R and B, with the gates reordered. Rows for a gate that the layer lacks are noise."""

    def reorder(name):
        gates = dict(zip(gate_order, np.split(stack_directions(layer, name), len(gate_order), 1)))
        noise = torch.randn(gates[gate_order[0]].shape).numpy()
        return np.concatenate([gates.get(gate, noise) for gate in onnx_gate_order], 1)

    biases = np.concatenate([reorder("bias_ih"), reorder("bias_hh")], 1)
    return {"W": reorder("weight_ih"), "R": reorder("weight_hh"), "B": biases}


def assert_matches_onnx_runtime(layer, operator, weights, extra_inputs, **attributes):
    x = torch.randn(STEP_COUNT, len(LENGTHS), INPUT_SIZE)
    states = [torch.randn(2, len(LENGTHS), HIDDEN_SIZE) for _ in range(1 + (operator == "LSTM"))]
    feed = {"X": x.numpy(), **weights, "lengths": np.array(LENGTHS, np.int32)}
    feed |= {f"initial{i}": state.numpy() for i, state in enumerate(states)} | extra_inputs
    output_names = ["Y", *(f"final{i}" for i in range(len(states)))]
    graph = helper.make_graph(
        [
            helper.make_node(
                operator, feed, output_names, hidden_size=HIDDEN_SIZE, direction="bidirectional", **attributes
            )
        ],
        operator,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for n, v in feed.items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    output, *final_states = map(torch.from_numpy, session.run(None, feed))

    with gw.backend("cpu"):
        actual = layer(x, tuple(states) if operator == "LSTM" else states[0], lengths=LENGTHS)
    expected = (
        output.transpose(1, 2).flatten(2),
        tuple(final_states) if operator == "LSTM" else final_states[0],
    )
    torch.testing.assert_close(actual, expected)


def make_layer(layer_class, **options):
    layer = layer_class(INPUT_SIZE, HIDDEN_SIZE, bidirectional=True, **options)
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, -0.5, 0.5)
    return layer


@pytest.mark.parametrize("coupled", [False, True])
@pytest.mark.parametrize("peephole", [False, True])
def test_lstm_matches_onnx_runtime(peephole, coupled):
    layer, extra_inputs = make_layer(gw.LSTM, peephole=peephole, coupled=coupled), {}
    if peephole:  # with coupled gates, ONNX Runtime ignores the third
        gates = "ioi" if coupled else "iof"
        extra_inputs["P"] = np.concatenate([stack_directions(layer, f"peephole_{gate}") for gate in gates], 1)
    weights = make_onnx_weights(layer, "igo" if coupled else "ifgo", "iofg")
    assert_matches_onnx_runtime(layer, "LSTM", weights, extra_inputs, input_forget=int(coupled))


@pytest.mark.parametrize("reset_after", [False, True])
def test_gru_matches_onnx_runtime(reset_after):
    layer = make_layer(gw.GRU, reset_after=reset_after)
    assert_matches_onnx_runtime(
        layer, "GRU", make_onnx_weights(layer, "rzn", "zrn"), {}, linear_before_reset=int(reset_after)
    )

"""The cost of a tiny inference call through each interface, relative to one eager `nn.LSTMCell` step."""

import itertools
import statistics
import timeit

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import gatework as gw

STEP_COUNT, BATCH_SIZE, HIDDEN_SIZE = 3, 2, 16


class MinimalGatedUnit(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.gate, self.candidate = nn.Linear(2 * size, size), nn.Linear(2 * size, size)

    def forward(self, x, h):
        h = torch.zeros_like(x) if h is None else h
        f = torch.sigmoid(self.gate(torch.cat([x, h], 1)))
        return (1 - f) * h + f * torch.tanh(self.candidate(torch.cat([x, f * h], 1)))


def measure_calls(calls, call_count, round_count=40):
    """Return the median time of each call in microseconds. Rounds alternate, so drift affects all alike."""
    rounds = [[timeit.timeit(call, number=call_count) for call in calls] for _ in range(round_count + 1)]
    return [statistics.median(times) / call_count * 1e6 for times in zip(*rounds[1:])]


def print_tiny_calls():
    x, cell = torch.randn(STEP_COUNT, BATCH_SIZE, HIDDEN_SIZE), nn.LSTMCell(HIDDEN_SIZE, HIDDEN_SIZE)
    lstm, accelerated = gw.LSTM(HIDDEN_SIZE, HIDDEN_SIZE), gw.accelerate(nn.LSTM(HIDDEN_SIZE, HIDDEN_SIZE))
    wrapped, gated = gw.Recurrent(cell), gw.Recurrent(MinimalGatedUnit(HIDDEN_SIZE))
    lengths = itertools.cycle([torch.tensor(pair) for pair in ([3, 2], [1, 3], [2, 2])])
    packed = pack_padded_sequence(x, torch.tensor([2, 3]), enforce_sorted=False)
    resets = itertools.cycle((torch.rand(100, STEP_COUNT, BATCH_SIZE) < 0.2).unbind())
    state, cell_state, gated_state, x_step = lstm(x)[1], cell(x[0]), gated(x)[1], x[0]
    cases = {
        "dense": (lambda hx: lstm(x, hx), state),
        "accelerated": (lambda hx: accelerated(x, hx), state),
        "packed": (lambda hx: lstm(packed, hx), state),
        "`lengths`": (lambda hx: lstm(x, hx, next(lengths)), state),
        "`resets`": (lambda hx: lstm(x, hx, resets=next(resets)), state),
        "`Recurrent(nn.LSTMCell)`": (lambda hx: wrapped(x, hx), cell_state),
        "`Recurrent(MinimalGatedUnit)`": (lambda hx: gated(x, hx), gated_state),
    }
    print("| Call | Without a state | With a state |\n| --- | --: | --: |")
    for name, (call, hx) in cases.items():
        calls = [
            lambda: cell(x_step, cell_state),
            lambda call=call: call(None),
            lambda call=call, hx=hx: call(hx),
        ]
        step_time, *times = measure_calls(calls, 200)
        print(f"| {name} | {' | '.join(f'{time:.1f} µs, {time / step_time:.2f}' for time in times)} |")
    print(f"\nOne `nn.LSTMCell` step takes {step_time:.1f} µs.\n")


def print_stream_chunks():
    print("| Steps x batch x hidden | `stream(chunk)` | `layer(chunk, state)` |\n| --- | --: | --: |")
    for shape in (3, 2, 16), (16, 1, 64), (50, 8, 128):
        layer, chunk = gw.LSTM(shape[2], shape[2]), torch.randn(shape)
        stream, state = layer.stream(), layer(chunk)[1]
        times = measure_calls([lambda s=stream, x=chunk: s(x), lambda m=layer, x=chunk, h=state: m(x, h)], 50)
        print(f"| {'x'.join(map(str, shape))} | {' | '.join(f'{time:.1f} µs' for time in times)} |")


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        print_tiny_calls()
        print_stream_chunks()

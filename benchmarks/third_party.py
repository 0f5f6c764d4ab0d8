"""Two models from PyPI, before and after `gw.accelerate`. It needs `pip install fastai g2p_en`."""

import copy
import importlib.util
import string
from pathlib import Path

import numpy as np
import torch
from torch import nn

import gatework as gw
from benchmarks.layers.hardware import measure_min_time


def print_comparison(name, model, call):
    """Print the times before and after `accelerate`, and the maximum relative error of `call(model)`."""
    accelerated, results = gw.accelerate(copy.deepcopy(model)), []
    for variant in model, accelerated:
        torch.manual_seed(0)
        results.append([tensor.detach().clone() for tensor in call(variant)])
    difference = max(float((a - b).norm() / a.norm()) for a, b in zip(*results, strict=True))
    # Interleave the measurements, so that both see the same allocator state and machine load.
    rounds = [
        (measure_min_time(lambda: call(model), 0.3), measure_min_time(lambda: call(accelerated), 0.3))
        for _ in range(4)
    ]
    before, after = map(min, zip(*rounds))
    print(f"| {name} | {before * 1e3:.1f} | {after * 1e3:.1f} | {before / after:.2f}x | {difference:.0e} |")


def benchmark_awd_lstm():
    """At its default sizes, with random weights, on the tensor subclass that fastai's loaders give."""
    from fastai.text.data import TensorText
    from fastai.text.models.awdlstm import AWD_LSTM

    with torch.no_grad():  # its weight drop stores non-leaf tensors, which deepcopy rejects
        model = AWD_LSTM(10_000, 400, 1152, 3)

    def run_inference(model, tokens):
        with torch.no_grad():
            model.eval().reset()
            return [model(tokens)]

    def run_training_step(model, tokens):
        model.train().reset()
        return torch.autograd.grad(model(tokens).square().sum(), list(model.parameters()))

    for name, call, shape in ("inference", run_inference, (1, 70)), ("training", run_training_step, (8, 35)):
        tokens = TensorText(torch.randint(10_000, shape))
        title = f"fastai AWD-LSTM, {name}, batch {shape[0]}, {shape[1]} steps"
        print_comparison(title, model, lambda model, call=call, tokens=tokens: call(model, tokens))


class GraphemeToPhoneme(nn.Module):
    """g2p_en's trained encoder and decoder. The package runs them in NumPy; here they are `nn.GRU`s."""

    START, END, END_OF_WORD, FIRST_LETTER_ID = 2, 3, 2, 3

    def __init__(self, weights):
        super().__init__()
        self.weights = w = {name: torch.from_numpy(value) for name, value in weights.items()}
        for part in "enc", "dec":
            gru = nn.GRU(w[f"{part}_w_ih"].shape[1], w[f"{part}_w_hh"].shape[1])
            names = {f"{n}_{s}_l0": f"{part}_{n[0]}_{s}" for n in ("weight", "bias") for s in ("ih", "hh")}
            gru.load_state_dict(
                {torch_name: w[checkpoint_name] for torch_name, checkpoint_name in names.items()}
            )
            self.add_module(part, gru)

    @torch.no_grad()
    def forward(self, word):
        """The scores of each phoneme, decoded greedily."""
        w, letters = self.weights, [self.FIRST_LETTER_ID + string.ascii_lowercase.index(c) for c in word]
        _, h = self.enc(w["enc_emb"][[*letters, self.END_OF_WORD], None])
        phoneme, scores = self.START, []
        while phoneme != self.END and len(scores) < 20:
            y, h = self.dec(w["dec_emb"][phoneme, None, None], h)
            scores.append(torch.addmv(w["fc_b"], w["fc_w"], y[0, 0]))
            phoneme = int(scores[-1].argmax())
        return torch.stack(scores)


def benchmark_g2p():
    # Importing g2p_en would download data.
    package_directory = Path(importlib.util.find_spec("g2p_en").origin).parent
    lines = (package_directory / "homographs.en").read_text().lower().splitlines()
    words = [word for line in lines if (word := line.partition("|")[0]).isalpha()]
    model = GraphemeToPhoneme(np.load(package_directory / "checkpoint20.npz"))
    print_comparison(
        f"g2p_en, {len(words)} words one by one", model, lambda model: [model(word) for word in words]
    )
    accelerated = gw.accelerate(copy.deepcopy(model))
    match_count = sum(torch.equal(model(word).argmax(1), accelerated(word).argmax(1)) for word in words)
    print(f"\n{match_count} of {len(words)} pronunciations are the same.")


if __name__ == "__main__":
    print(f"| Model ({torch.get_num_threads()} threads) | Before, ms | After, ms | Speed-up | Difference |")
    print("| --- | ---: | ---: | ---: | ---: |")
    benchmark_awd_lstm()
    benchmark_g2p()

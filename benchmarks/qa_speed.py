"""Time the paper's training step: ten restarts as one model, against one by one in plain PyTorch.

    python -m benchmarks.qa_speed DATA

Both take the same batches for one epoch of linear start and five after it, the full recipe's ratio, in
CPU seconds on one thread. The plain network trains one restart, and its time is multiplied by ten. It is
given prebuilt batches and no noise, and neither is timed reading files or validating.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.qa import extract_tasks
from benchmarks.qa_reference import run_reference_step
from gatework.qa import MemoryNetwork
from gatework.qa.corpus import Corpus, Vocabulary, split_validation
from gatework.qa.datasets import read_examples
from gatework.qa.settings import resolve_settings
from gatework.qa.train import train_memory_network


def time_training(path):
    settings = resolve_settings("paper", {"linear_start": 1, "epochs": 5})
    examples = split_validation(read_examples(path)[path], settings.seed)[0]
    memory = min(settings.memory, max(example.fact_count for example in examples))
    vocabulary = Vocabulary.from_examples(examples, memory)
    corpus = Corpus(examples, vocabulary, memory)
    shape = {"hops": settings.hops, "memory": memory, "width": int(corpus.sentence_lengths.max())}
    network = MemoryNetwork(len(vocabulary), settings.size, restarts=settings.restarts, **shape)
    tables = [table.clone().requires_grad_() for table in network.tables.detach()[:, :, 0].unbind(1)]

    times = [time.process_time()]
    train_memory_network(network, corpus, corpus, settings, lambda *_: times.append(time.process_time()))

    rng, steps = np.random.default_rng(settings.seed), len(corpus) // settings.batch_size
    batches = list(map(corpus.get_batch, rng.integers(len(corpus), size=(6 * steps, settings.batch_size))))
    start_time = time.process_time()
    for step, batch in enumerate(batches):
        learning_rate = settings.learning_rate / 2 ** (step // steps)  # The recipe's schedule at 5 epochs.
        run_reference_step(tables, batch, learning_rate, linear=step < steps, **shape)
    return times[-1] - times[0], settings.restarts * (time.process_time() - start_time)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory:
        files = extract_tasks(parser.parse_args().data, "en", directory)
        times = {task: time_training(train) for task, (train, _) in files.items()}
    for name, (batched, sequential) in (times | {"all": np.sum(list(times.values()), 0)}).items():
        speedup = sequential / batched
        print(f"Task {name}: batched {batched:.2f} s, sequential {sequential:.2f} s, {speedup:.1f}x")

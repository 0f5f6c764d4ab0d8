"""Speed of the classifier from raw strings, beside TF-IDF and, if transformers is installed, MiniLM.

python -m benchmarks.classify_speed DIRECTORY, where DIRECTORY is as for benchmarks.classify.
"""

import argparse
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.classify import SYSTEMS, read_split
from benchmarks.classify_baselines import MiniLM


def measure_seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--set", default="banking77")
    args = parser.parse_args()
    train, test = read_split(args.directory, args.set)

    models = {name: SYSTEMS[name]() for name in ("tfidf", "gatework")}
    for model in models.values():
        model.fit(train.texts[::20], train.labels[::20])  # imports and compiles
    # Interleave the systems, so that variation in machine load affects all of them equally.
    rounds = [
        {name: measure_seconds(model.fit, train.texts, train.labels) for name, model in models.items()}
        for _ in range(3)
    ]
    training = {name: f"{median(times[name] for times in rounds):.2f}" for name in models}
    if find_spec("transformers"):
        models["minilm"] = MiniLM()
    rounds = [
        {name: measure_seconds(model.predict, test.texts) for name, model in models.items()} for _ in range(3)
    ]

    print("| System | Training (s) | Texts/s | One text (ms) |\n| --- | --- | --- | --- |")
    for name, model in models.items():
        throughput = len(test.texts) / median(times[name] for times in rounds)
        latency = median(measure_seconds(model.predict, [text]) for text in test.texts[::10])
        print(f"| {name} | {training.get(name, '')} | {throughput:,.0f} | {1000 * latency:.3f} |")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model")
        models["gatework"].save(path)
        print(f"\nModel file: {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()

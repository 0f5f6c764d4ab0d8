"""Test accuracy of Gatework's classifier and its baselines, as Markdown rows.

python -m benchmarks.classify DIRECTORY, where DIRECTORY holds NAME.train.csv.gz and NAME.test.csv.gz.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.classify_baselines import MINILM, FastText, make_tfidf_baseline
from gatework import TextClassifier
from gatework.classify.datasets import read_dataset
from gatework.classify.evaluate import compute_calibration_error

SYSTEMS = {
    "tfidf": make_tfidf_baseline,
    "fasttext": FastText,
    "gatework": TextClassifier,
    "no-encoder": partial(TextClassifier, cell="none"),
    "pretrained": partial(TextClassifier, pretrained=MINILM),
}


def read_split(directory, name):
    return [read_dataset(directory / f"{name}.{part}.csv.gz") for part in ("train", "test")]


def measure_accuracy(model, train, test):
    """Return the accuracy in percent, and the calibration error if the model gives probabilities."""
    correct = np.array(model.fit(train.texts, train.labels).predict(test.texts)) == np.array(test.labels)
    if not hasattr(model, "predict_proba"):
        return 100 * correct.mean(), np.nan
    return 100 * correct.mean(), compute_calibration_error(model.predict_proba(test.texts).max(1), correct)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sets", nargs="+", help="default: all in the directory")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    print("| Set | System | Accuracy | Each seed | Calibration error |\n| --- | --- | --- | --- | --- |")
    for name in args.sets or sorted(
        path.name.split(".")[0] for path in args.directory.glob("*.train.csv.gz")
    ):
        train, test = read_split(args.directory, name)
        for system in args.systems:
            accuracy, ece = np.array(
                [measure_accuracy(SYSTEMS[system](seed=s), train, test) for s in range(args.seeds)]
            ).T
            per_seed = " ".join(f"{value:.1f}" for value in accuracy)
            print(
                f"| {name} | {system} | {accuracy.mean():.2f} | {per_seed} | {ece.mean():.3f} |", flush=True
            )


if __name__ == "__main__":
    main()

"""Time the three tools through their Python and command forms, on a small and a large input.

    python -m benchmarks.tools DATA [--only lm]

DATA has the directories splits (as for benchmarks.classify) and wikitext2. A Python time follows a warm-up
call. A command's time includes its start-up, with the kernels in the disk cache.
"""

import argparse
import csv
import gzip
import json
import subprocess
import sys
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import gatework as gw
from benchmarks.classify import read_split
from benchmarks.classify_speed import measure_seconds
from gatework.qa import make_stories

MAX_REPEATED_SECONDS = 3


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def write_table(path, dataset, row_count):
    """Write `row_count` rows, repeating `dataset` if it has fewer; return the texts, labels and path."""
    rows = list(islice(cycle(zip(dataset.texts, dataset.labels)), row_count))
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return *map(list, zip(*rows)), path


def iterate_classify_jobs(data, directory):
    """Yield each job's description, its Python call and its command's arguments."""
    (train, test), model, path = (
        read_split(data / "splits", "ag_news"),
        gw.TextClassifier(),
        directory / "model",
    )
    for count in (200, 5000):
        texts, labels, table = write_table(directory / "train.csv", train, count)
        yield f"{count:,} rows", partial(model.fit, texts, labels), ["train", table, "-o", path]
    for count in (1, 50_000):
        texts, labels, table = write_table(directory / "test.csv", test, count)
        yield f"{count:,} rows", partial(model.predict, texts), ["predict", path, table]
        yield f"{count:,} rows", partial(model.evaluate, texts, labels), ["eval", path, table]


def iterate_lm_jobs(data, directory):
    with gzip.open(data / "wikitext2" / "wiki.valid.tokens.gz", "rt") as file:
        words = file.read().split()

    def write_words(count):
        lines = [" ".join(words[start : start + 20]) for start in range(0, count, 20)]
        return lines, write_lines(directory / "text.txt", lines)

    path = directory / "model"
    for count, size in ((2000, 64), (200_000, 320)):
        settings = {"unit": "word", "steps": 100, "hidden_size": size}
        model, text = gw.LanguageModel(**settings), write_words(count)[1]
        options = [part for name, value in settings.items() for part in ("--set", f"{name}={value}")]
        yield f"{count:,} words, 100 steps", partial(model.fit, text), ["train", text, "-o", path, *options]
    for count in (20, 50_000):
        lines, text = write_words(count)
        yield f"{count:,} words", partial(model.evaluate, text), ["eval", path, text]
        yield f"{count:,} words", partial(model.score, lines), ["score", path, text]
    for count in (20, 5000):
        text = write_words(count)[1]
        yield (
            f"--dynamic, {count:,} words",
            partial(model.evaluate, text, dynamic=True),
            ["eval", path, text, "--dynamic"],
        )
        yield (
            f"{count:,} words",
            partial(model.generate, "The", count),
            ["generate", path, "The", "--length", count],
        )


def iterate_qa_jobs(_, directory):
    model, path = gw.StoryReader(), directory / "model"

    def write_stories(count, seed):
        return write_lines(directory / "stories.jsonl", map(json.dumps, make_stories(count, seed)))

    for count in (100, 3000):
        stories = write_stories(count, 0)
        yield f"{count:,} stories", partial(model.fit, stories), ["train", stories, "-o", path]
    for count in (1, 20_000):
        stories = write_stories(count, 1)
        yield f"{count:,} stories", partial(model.evaluate, stories), ["eval", path, stories]
    for count in (4, 200):
        (story,) = make_stories(1, 2, count)
        facts, question = write_lines(directory / "facts.txt", story["facts"]), story["question"]
        yield f"{count} facts", partial(model.ask, story["facts"], question), ["ask", path, facts, question]


TOOLS = {"classify": iterate_classify_jobs, "lm": iterate_lm_jobs, "qa": iterate_qa_jobs}


def measure_warm_seconds(call):
    """Return the time of a second call, or of the first if that is too long for its warm-up to matter."""
    seconds = measure_seconds(call)
    return seconds if seconds > MAX_REPEATED_SECONDS else measure_seconds(call)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=TOOLS, default=list(TOOLS))
    options = parser.parse_args()
    print("| Task | Input | Python, s | Command, s |\n| --- | --- | --: | --: |")
    for tool in options.only:
        with tempfile.TemporaryDirectory() as directory:
            for description, call, arguments in TOOLS[tool](options.data, Path(directory)):
                command = [sys.executable, "-m", "gatework.cli", tool, *map(str, arguments)]
                run_command = partial(subprocess.run, command, capture_output=True, check=True)
                times = measure_warm_seconds(call), measure_seconds(run_command)
                print(
                    f"| `{tool} {arguments[0]}` | {description} | {times[0]:.3g} | {times[1]:.3g} |",
                    flush=True,
                )

"""`gatework demo`."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from gatework.cli.console import print_result, print_table, show_progress
from gatework.store import validate_model_path

_EXAMPLES = [
    "Cancel the task and wait for the event loop to stop.",
    "Return the charset of this message's Content-Type header.",
    "Fail unless the mock was called exactly once.",
    "Send the record to every handler of this level.",
]


def run_demo(
    output: Annotated[Path, Option("--output", "-o", help="The model file to write.")] = Path("demo.model"),
) -> None:
    """Train a classifier on standard library docstrings. Downloads nothing."""
    validate_model_path(output)
    from sklearn.model_selection import train_test_split

    from gatework.classify import TextClassifier
    from gatework.classify.demo_data import load_docstrings

    texts, labels = load_docstrings()
    train_texts, test_texts, train_labels, test_labels = train_test_split(
        texts, labels, test_size=0.2, stratify=labels, random_state=0
    )
    print_result(f"Training on {len(train_texts):,} docstrings from {len(set(labels))} packages.")
    with show_progress("Training") as progress:
        model = TextClassifier().fit(train_texts, train_labels, progress=progress)
    print_result(
        f"Accuracy on {len(test_texts):,} held-out docstrings: {model.score(test_texts, test_labels):.1%}"
    )
    predictions = model.top_k(_EXAMPLES, 1)
    print_table(
        ["New text", "Package", "Probability"], ([text, *top[0]] for text, top in zip(_EXAMPLES, predictions))
    )
    model.save(output)

    # `make demo` runs the command from an environment that is not on the PATH.
    command = "gatework" if shutil.which("gatework") else str(Path(sys.executable).with_name("gatework"))
    print_result()
    print_result(f"Saved {output}. To classify another text:")
    print_result(
        f'  echo "Parse an XML document" | {shlex.join([command, "classify", "predict", str(output)])}'
    )

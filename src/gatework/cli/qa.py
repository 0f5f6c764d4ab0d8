"""`gatework qa train | eval | ask | stories`."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from gatework.cli.console import print_notice, print_result, print_table, show_progress
from gatework.cli.options import EncodingOption, JsonOption, ModelArgument, SeedOption
from gatework.store import validate_model_path

app = Typer(help="Answer questions about stories.", no_args_is_help=True, rich_markup_mode=None)

FilesArgument = Annotated[
    list[str],
    Argument(metavar="FILE...", help="Stories with questions: JSON Lines, a JSON array or bAbI's format."),
]


@app.command("train", epilog="Example: gatework qa train stories.jsonl -o stories.model")
def train_model(
    files: FilesArgument,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL", help="Where to save the model.")],
    valid: Annotated[list[str] | None, Option(metavar="FILE", help="Default: 10% of the questions.")] = None,
    recipe: Annotated[str, Option(help="default, paper, paper-joint or paper-nonlinear.")] = "default",
    restarts: Annotated[int | None, Option(help="Models trained together, of which one is kept.")] = None,
    hops: Annotated[int | None, Option(help="Passes over the facts.")] = None,
    size: Annotated[int | None, Option(help="Word embedding size.")] = None,
    memory: Annotated[int | None, Option(help="Number of latest facts that the model reads.")] = None,
    epochs: Annotated[int | None, Option(help="Maximum number of epochs.")] = None,
    seed: SeedOption = 0,
    device: Annotated[str, Option(help="Train on cpu or cuda. The saved model runs on the CPU.")] = "cpu",
    encoding: EncodingOption = "utf-8",
) -> None:
    """Train one model on the questions in all the files, and save it."""
    start_time = time.monotonic()
    validate_model_path(output)
    from gatework.qa import StoryReader

    reader = StoryReader(
        recipe, restarts=restarts, hops=hops, size=size, memory=memory, epochs=epochs, seed=seed
    )
    with show_progress("Training") as progress:
        reader.fit(files, valid or None, device=device, encoding=encoding, progress=progress)
    reader.save(output)
    metrics = reader.validation
    _warn_about_limits(metrics, reader.trained.memory_size, "validation questions")
    print_result(f"Validation accuracy: {metrics['accuracy']:.1%} of {metrics['questions']:,} questions")
    print_notice(f"Saved {output} after {time.monotonic() - start_time:.1f} s.")


@app.command("eval", epilog="Example: gatework qa eval stories.model test.jsonl --json")
def evaluate_model(
    model: ModelArgument,
    files: FilesArgument,
    as_json: JsonOption = False,
    encoding: EncodingOption = "utf-8",
) -> None:
    """Score every question, in total and by file."""
    from gatework.qa import StoryReader

    reader = StoryReader.load(model)
    result = reader.evaluate(files, encoding=encoding)
    _warn_unknown_words(result["unknown_words"], reader.settings.network)
    _warn_about_limits(result, reader.trained.memory_size, "questions")
    if as_json:
        print(json.dumps(result))
    else:
        print_result(f"Accuracy {result['accuracy']:.1%} of {result['questions']:,} questions")
        rows = ([name, row["accuracy"], row["questions"]] for name, row in result["files"].items())
        print_table(["file", "accuracy", "questions"], rows)


@app.command("ask", epilog='Example: gatework qa ask stories.model facts.txt "Where is the key?"')
def ask_question(
    model: ModelArgument,
    story: Annotated[
        str, Argument(metavar="STORY_FILE", help="One fact per line, oldest first; - for stdin.")
    ],
    question: Annotated[str, Argument(metavar="QUESTION")],
    as_json: JsonOption = False,
    encoding: EncodingOption = "utf-8",
) -> None:
    """Print the answer, its probability and source, and each hop's attention over the facts."""
    from gatework.qa import StoryReader, read_facts

    reader = StoryReader.load(model)
    result = reader.ask(read_facts(story, encoding), question)
    _warn_unknown_words(result.unknown, reader.settings.network)
    if result.dropped:
        print_notice(
            f"The story is longer than the model's memory: it read the latest {len(result.facts):,} facts "
            f"and not the {result.dropped:,} before them."
        )
    if result.overlong:
        print_notice(f"Facts longer than any training sentence: {result.overlong:,}. Write one per line.")
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        print_result(f"{result.answer} (probability {result.probability:.3f})")
        if result.source is not None:
            print_result(
                f"Copied from fact {result.dropped + result.source + 1}: {result.facts[result.source]}"
            )
        hops = [f"hop {hop}" for hop in range(1, len(result.attention) + 1)]
        print_table([*hops, "fact"], zip(*result.attention, result.facts))


@app.command("stories", epilog="Example: gatework qa stories 1000 > stories.jsonl")
def print_stories(
    count: Annotated[int, Argument(metavar="[COUNT]", min=1, max=1_000_000)] = 1000,
    seed: Annotated[int, Option(help="The same seed gives the same stories.")] = 0,
) -> None:
    """Print synthetic stories as JSON Lines, to try the other commands on."""
    from gatework.qa import make_stories

    for record in make_stories(count, seed):
        print(json.dumps(record))


def _warn_unknown_words(words: list[str], network: str) -> None:
    if words:
        more = f" and {len(words) - 20:,} more" if len(words) > 20 else ""
        treatment = "matched by spelling only" if network == "pointer" else "skipped"
        print_notice(f"Out-of-vocabulary words {treatment}: {' '.join(words[:20])}{more}")


def _warn_about_limits(result: dict[str, int], memory_size: int, subject: str) -> None:
    if count := result["unseen_answers"]:
        print_notice(
            f"Counted as errors: {count:,} of the {subject}, "
            "whose answer the model can neither select nor copy."
        )
    if count := result["long_stories"]:
        print_notice(f"{count:,} {subject} have a story longer than the memory of {memory_size:,} facts.")

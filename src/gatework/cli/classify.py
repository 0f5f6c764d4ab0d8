"""`gatework classify train | eval | predict | audit | serve`."""

import json
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from gatework.cli import options
from gatework.cli.batches import iter_batches
from gatework.cli.classify_output import (
    PredictionColumns,
    join_labels,
    print_evaluation,
    print_training_summary,
)
from gatework.cli.console import flush_notices, print_notice, show_progress
from gatework.errors import InputError, import_optional
from gatework.store import validate_model_path
from gatework.text.columns import get_text, select_text_columns
from gatework.text.output import DelimitedWriter, RowWriter
from gatework.text.source import Row
from gatework.text.table import ReadOptions, open_table

if TYPE_CHECKING:
    from gatework.classify import Predictor
    from gatework.classify.datasets import Dataset
    from gatework.classify.labels import Labels

app = Typer(
    help="Train, evaluate and apply a text classifier.",
    epilog="Example: gatework classify train reviews.csv -o reviews.model",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_FORMATS = "CSV, TSV, JSON, Parquet, xlsx, labelled lines, or a directory per class; - for standard input."
FileArgument = Annotated[str, Argument(metavar="FILE", help=_FORMATS)]
TextOption = Annotated[list[str] | None, Option(help="Text column name or number (from 1). Repeat to join.")]
LabelOption = Annotated[list[str] | None, Option(help="Label column name or number. Repeat for 0/1 columns.")]
SeparatorOption = Annotated[
    str | None, Option(help="The character between a cell's labels; or space, or none.")
]
PretrainedOption = Annotated[
    str | None, Option(metavar="NAME", help="Hugging Face model or directory with token embeddings.")
]
_CELL_HELP = "lstm, gru or another built-in cell; module:Class; or none."
HeaderOption = Annotated[bool | None, Option("--header/--no-header", help="Whether the table has a header.")]
DelimiterOption = Annotated[
    str | None, Option(help="One character; tab; space after a leading label; or none.")
]
ThresholdOption = Annotated[
    float | None,
    Option(min=0, max=1, help="Minimum probability of a label [0; multi-label: tuned per label]."),
]


@app.command("train", epilog="Example: gatework classify train reviews.csv -o reviews.model")
def train_model(
    file: FileArgument,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The model file to write.")],
    valid: Annotated[str | None, Option(metavar="FILE", help="Calibration data [a tenth of FILE].")] = None,
    pretrained: PretrainedOption = None,
    teacher: Annotated[
        str | None, Option(metavar="NAME", help="Hugging Face encoder or directory to distill.")
    ] = None,
    unlabelled: Annotated[
        str | None, Option(metavar="FILE", help="More texts, for the teacher to label.")
    ] = None,
    teacher_epochs: Annotated[int | None, Option(help="Fine-tuning epochs; 0 freezes the teacher.")] = None,
    class_weight: Annotated[str | None, Option(help='balanced, or JSON such as {"spam": 5}.')] = None,
    weight_column: Annotated[str | None, Option(help="Column with the weight of each row.")] = None,
    cell: Annotated[str, Option(help=_CELL_HELP)] = "lstm",
    pooling: Annotated[str, Option(help="max, mean, last or attention.")] = "max",
    bidirectional: Annotated[bool, Option("--bidirectional/--unidirectional", help="Encoder type.")] = True,
    layers: Annotated[int, Option(help="Number of recurrent layers.")] = 1,
    embedding_size: Annotated[int | None, Option(help="Size of a token embedding.")] = None,
    hidden_size: Annotated[int | None, Option(help="Hidden size of each direction.")] = None,
    epochs: Annotated[int | None, Option(help="By default derived from the size of the data.")] = None,
    seed: options.SeedOption = 0,
    device: Annotated[str | None, Option(help="cpu or cuda [a GPU for the teacher, if present].")] = None,
    text_column: TextOption = None,
    label_column: LabelOption = None,
    label_separator: SeparatorOption = None,
    header: HeaderOption = None,
    delimiter: DelimiterOption = None,
    encoding: options.EncodingOption = "utf-8",
) -> None:
    """Train a classifier on labelled texts and save it."""
    validate_model_path(output)
    from gatework.classify.datasets import read_dataset, read_texts

    start_time, class_weights = time.perf_counter(), _parse_class_weight(class_weight)
    read_options = _make_read_options(text_column, label_column, label_separator, header, delimiter, encoding)
    data, labels = _read_training_rows(file, read_options._replace(weight_column=weight_column))
    valid_pair = unlabelled_texts = None
    if valid is not None:
        classes = set(labels.classes or ())
        valid_data = read_dataset(valid, read_options, data.columns, classes, data.multi_label)
        flush_notices(valid_data.name, valid_data.notices)
        for index, label_set in enumerate(valid_data.get_label_sets()):
            if unseen := [label for label in label_set if label not in classes]:
                location = valid_data.format_location(index)
                raise InputError(
                    f"{location}: {unseen[0]!r} is not in {data.name}. Add it, or delete this row."
                )
        valid_pair = valid_data.texts, labels._replace(sets=valid_data.get_label_sets())
    if unlabelled is not None:
        unlabelled_data = read_texts(unlabelled, encoding, data.columns)
        flush_notices(unlabelled_data.name, unlabelled_data.notices)
        unlabelled_texts = unlabelled_data.texts

    from gatework.classify import TextClassifier
    from gatework.training.distributed import get_rank_and_world_size

    is_main_process = get_rank_and_world_size()[0] == 0
    options.allow_local_import(cell)
    model = TextClassifier(
        cell=cell,
        pooling=pooling,
        bidirectional=bidirectional,
        num_layers=layers,
        embedding_size=embedding_size,
        hidden_size=hidden_size,
        pretrained=pretrained,
        epochs=epochs,
        class_weight=class_weights,
        teacher=teacher,
        teacher_epochs=teacher_epochs,
        seed=seed,
    )
    stages = ("Teacher", "Student") if teacher else ("Training",)
    with show_progress(*stages, show=is_main_process) as progress:
        weights = data.weights or None
        model.fit(
            data.texts, labels, weights, unlabelled_texts, valid=valid_pair, progress=progress, device=device
        )
    if is_main_process:
        model.columns_ = data.columns
        model.save(output)
        print_training_summary(model, len(data.texts))
        megabytes, seconds = output.stat().st_size / 1e6, time.perf_counter() - start_time
        print_notice(f"Saved {output} ({megabytes:.1f} MB) after {seconds:.1f} s.")


@app.command("eval", epilog="Example: gatework classify eval reviews.model held-out.csv")
def evaluate_model(
    model: options.ModelArgument,
    file: FileArgument,
    as_json: options.JsonOption = False,
    threshold: ThresholdOption = None,
    cell: options.CellOption = None,
    text_column: TextOption = None,
    label_column: LabelOption = None,
    label_separator: SeparatorOption = None,
    header: HeaderOption = None,
    delimiter: DelimiterOption = None,
    encoding: options.EncodingOption = "utf-8",
) -> None:
    """Evaluate a classifier on labelled texts and list its errors."""
    from gatework.classify.datasets import read_dataset

    classifier = _load_predictor(model, cell, _select_engine(file))
    read_options = _make_read_options(text_column, label_column, label_separator, header, delimiter, encoding)
    multi_label = classifier.thresholds_ is not None
    data = read_dataset(file, read_options, classifier.columns_, classifier.classes_.tolist(), multi_label)
    flush_notices(data.name, data.notices)
    report = classifier._evaluate_rows(data.texts, data.get_label_sets(), data.line_numbers, threshold)
    if unseen := report["unseen_labels"]:
        examples = ", ".join(map(repr, list(unseen)[:10])) + ", ..." * (len(unseen) > 10)
        print_notice(f"{sum(unseen.values()):,} rows count as errors; labels unseen in training: {examples}")
    if as_json:
        print(json.dumps(report))
    else:
        print_evaluation(report)


@app.command("predict", epilog="Example: gatework classify predict reviews.model new.csv > labelled.csv")
def predict_labels(
    model: options.ModelArgument,
    file: Annotated[str, Argument(metavar="[FILE]", help="A table, or one text per line.")] = "-",
    top_k: Annotated[
        int | None, Option("--top-k", "-k", min=1, help="Labels per text [1; multi-label: all that apply].")
    ] = None,
    threshold: ThresholdOption = None,
    as_json: options.JsonOption = False,
    cell: options.CellOption = None,
    text_column: TextOption = None,
    label_column: LabelOption = None,
    label_separator: SeparatorOption = None,
    header: HeaderOption = None,
    delimiter: DelimiterOption = None,
    encoding: options.EncodingOption = "utf-8",
) -> None:
    """Predict labels, with one output row per input row."""
    from gatework.classify.decisions import decide_labels

    classifier = _load_predictor(model, cell, _select_engine(file))
    columns = PredictionColumns(classifier, top_k, label_separator)
    read_options = _make_read_options(text_column, label_column, None, header, delimiter, encoding)
    with open_table(file, read_options, classifier.columns_.get_names(), allow_plain_text=True) as table:
        text_indices = select_text_columns(table, classifier.columns_)
        flush_notices(table.source.name, table.notices)
        writer, row_count = RowWriter(table, columns.names, sys.stdout, as_json), 0
        for rows in iter_batches(table.rows, _count_characters, 16_384, file):
            probabilities = classifier.predict_proba([get_text(table, row, text_indices) for row in rows])
            for (_, cells), decision in zip(rows, decide_labels(classifier, probabilities, top_k, threshold)):
                writer.write_row(cells, columns.get_cells(decision, writer.as_json))
            sys.stdout.flush()
            row_count += len(rows)
    if not row_count:
        table.notices.append("there are no rows to label")
    if count := writer.escaped_count:
        noun = "cell" if count == 1 else "cells"
        table.notices.append(
            f"escaped {count:,} {noun} that a spreadsheet could execute; --json escapes none"
        )
    flush_notices(table.source.name, table.notices)


@app.command("audit", epilog="Example: gatework classify audit reviews.csv > suspects.csv")
def audit_labels(
    file: FileArgument,
    threshold: Annotated[float, Option(min=0, max=1, help="List rows whose score exceeds this.")] = 0.3,
    folds: Annotated[int, Option(help="Number of cross-validation folds.")] = 5,
    pretrained: PretrainedOption = None,
    cell: Annotated[str, Option(help=_CELL_HELP)] = "none",
    seed: options.SeedOption = 0,
    text_column: TextOption = None,
    label_column: LabelOption = None,
    label_separator: SeparatorOption = None,
    header: HeaderOption = None,
    delimiter: DelimiterOption = None,
    encoding: options.EncodingOption = "utf-8",
) -> None:
    """List the rows whose label is probably wrong, most probable first, as CSV."""
    read_options = _make_read_options(text_column, label_column, label_separator, header, delimiter, encoding)
    data, labels = _read_training_rows(file, read_options)
    from gatework.classify import TextClassifier
    from gatework.classify.audit import find_label_errors

    options.allow_local_import(cell)
    model = TextClassifier(cell=cell, pretrained=pretrained, seed=seed)
    with show_progress("Cross-validating") as progress:
        errors = find_label_errors(
            data.texts, labels, model, fold_count=folds, threshold=threshold, progress=progress
        )
    writer = DelimitedWriter(sys.stdout)
    writer.write_cells(["line", "label", "suggested_label", "score", "text"])
    for row, label, suggested, score in errors:
        cells = (join_labels(x, data.columns.separator) for x in (label, suggested))
        writer.write_cells([data.line_numbers[row], *cells, round(score, 4), data.texts[row]])
    print_notice(f"{data.name}: {len(errors):,} of {len(data.texts):,} rows have a score over {threshold:g}.")


@app.command("serve", epilog="Example: gatework classify serve reviews.model --port 8000")
def serve_model(
    model: options.ModelArgument,
    host: Annotated[str, Option(help="The address to listen on. There is no authentication.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port; 0 selects a free one.")] = 8000,
    engine: Annotated[
        str, Option(help="torch for throughput, or numpy for start-up time and memory.")
    ] = "torch",
    cell: options.CellOption = None,
) -> None:
    """Serve predictions over HTTP: POST /predict {"texts": [...]} and GET /health."""
    import_optional("aiohttp", "serve")
    import asyncio

    from gatework.classify.server import run_server

    if not host.strip():  # it would bind every interface
        raise InputError("--host is empty. Give an address, such as 127.0.0.1.")
    classifier = _load_predictor(model, cell, engine)
    for count in 1, 2:
        classifier.predict_proba(["warm up the kernels", ""][:count])
    asyncio.run(run_server(classifier, host, port, lambda url: print_notice(f"Serving {model} on {url}")))


def _select_engine(file: str) -> str:
    from gatework.classify.predictor import select_engine

    return select_engine(os.path.getsize(file) if os.path.isfile(file) else 0)


def _load_predictor(path: Path, cell: str | None, engine: str) -> "Predictor":
    from gatework.classify import Predictor

    options.allow_local_import(cell)
    return Predictor(path, cell, engine)


def _make_read_options(
    text_columns: Sequence[str] | None,
    label_columns: Sequence[str] | None,
    label_separator: str | None,
    header: bool | None,
    delimiter: str | None,
    encoding: str,
) -> ReadOptions:
    names = label_columns or ()
    label_column, indicators = (names[0], ()) if len(names) == 1 else (None, names)
    return ReadOptions(
        text_columns or (), label_column, header, delimiter, encoding, indicators, label_separator
    )


def _read_training_rows(file: str, read_options: ReadOptions) -> tuple["Dataset", "Labels"]:
    from gatework.classify.datasets import read_dataset
    from gatework.classify.labels import Labels

    data = read_dataset(file, read_options)
    flush_notices(data.name, data.notices)
    labels = Labels(data.get_label_sets(), data.multi_label).resolve_classes(
        data.format_location, check_lists=False
    )
    if len(labels.classes or ()) == sum(map(len, labels.sets)) > 20:
        raise InputError(f"{data.name}: no label repeats. Choose another --label-column, or add rows.")
    return data, labels


def _parse_class_weight(value: str | None) -> Any:
    if value is None or value == "balanced":
        return value
    with suppress(ValueError):
        if isinstance(weights := json.loads(value), dict):
            return weights
    raise InputError(
        f"""--class-weight cannot be {value!r}. Give balanced, or JSON such as '{{"spam": 5}}'."""
    )


def _count_characters(row: Row) -> int:
    return sum(len(cell) for cell in row[1] if isinstance(cell, str))

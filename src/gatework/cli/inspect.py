"""`gatework inspect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gatework
from gatework.cli.console import print_notice
from gatework.cli.options import CellOption, EncodingOption, ModelArgument, allow_local_import
from gatework.errors import InputError


def inspect_model(
    model: ModelArgument,
    output: Annotated[Path, Option("--output", "-o", metavar="PAGE.html", help="The HTML file to write.")],
    text: Annotated[
        str | None, Argument(metavar="TEXT", help="The input; for a story reader, one fact per line.")
    ] = None,
    file: Annotated[
        str | None, Option("--file", metavar="FILE", help="Read the text from a file; - for standard input.")
    ] = None,
    label: Annotated[str | None, Option(help="Classifier: the label to explain.")] = None,
    at: Annotated[int | None, Option(help="Language model: the gradient's target token, from 1.")] = None,
    question: Annotated[str | None, Option(help="Story reader: the question.")] = None,
    cell: CellOption = None,
    encoding: EncodingOption = "utf-8",
) -> None:
    """Write an HTML page with a model's prediction, gates and states at each token.

    \b
    Example: gatework inspect reviews.model "Dull, but the cast is great" -o page.html
    """
    if (text is None) == (file is None):
        raise InputError("Give either a text argument or --file FILE, but not both.")
    if file and output.exists() and Path(file).exists() and output.samefile(file):
        raise InputError(f"{output} is also the --file input, so it is left alone. Choose another name.")
    from gatework.report.files import validate_page_path
    from gatework.report.inspection import read_text

    validate_page_path(output)
    allow_local_import(cell)
    loaded_model = gatework.load(model, cell)
    input_text = text if file is None else read_text(loaded_model, file, encoding)
    gatework.inspect(loaded_model, input_text, output, label=label, at=at, question=question)
    print_notice(f"Wrote {output} ({output.stat().st_size / 1e3:,.0f} kB). Open it in a browser.")

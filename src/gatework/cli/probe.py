"""`gatework probe gradients | recall | adding | reverse-copy | mogrifier`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from gatework.cli.console import print_notice, print_result, print_table, show_progress
from gatework.cli.options import EncodingOption, allow_local_import

app = Typer(
    help="Run an experiment on memory: print its table and save its plot.",
    epilog="Example: gatework probe recall --cell gru --cell my_cells:Leaky",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Cells = Annotated[
    list[str] | None,
    Option("--cell", metavar="CELL", help="A cell to compare: a built-in name or module:Class. Repeatable."),
]
Biases = Annotated[
    list[float] | None,
    Option("--forget-bias", metavar="BIAS", help="Also run with this forget-gate bias offset. Repeatable."),
]
HiddenSize = Annotated[int | None, Option(help="Hidden size of the layer.")]
Steps = Annotated[int | None, Option(help="Training steps for each network.")]
Seeds = Annotated[int | None, Option(help="Number of trials per configuration.")]
Output = Annotated[
    Path | None, Option("--output", "-o", metavar="FILE", help="The plot, .svg or .png; by default NAME.svg.")
]
Plot = Annotated[bool, Option("--plot/--no-plot", help="Save a plot. Requires matplotlib.")]


@app.command(
    "gradients", epilog="Example: gatework probe gradients --cell lstm --forget-bias 2 --distance 300"
)
def measure_gradients(
    context: Context,
    cells: Cells = None,
    forget_biases: Biases = None,
    distance: Annotated[int | None, Option(help="Maximum steps between input and output.")] = None,
    hidden_size: HiddenSize = None,
    seeds: Seeds = None,
    output: Output = None,
    plot: Plot = True,
) -> None:
    """Gradient norm by distance, cell and forget-gate bias."""
    _run_probe(context)


@app.command(
    "adding",
    help="The longest gap over which a cell learns to add.",
    epilog="Example: gatework probe adding --cell lstm --gap 50 --gap 200",
)
@app.command(
    "recall",
    help="The longest gap over which a cell learns to recall a cue.",
    epilog="Example: gatework probe recall --cell gru --cell my_cells:Leaky",
)
def find_longest_gaps(
    context: Context,
    cells: Cells = None,
    gaps: Annotated[list[int] | None, Option("--gap", metavar="STEPS", help="Gap size. Repeatable.")] = None,
    forget_biases: Biases = None,
    window: Annotated[int | None, Option(help="Truncated backpropagation steps; 0 skips that run.")] = None,
    steps: Steps = None,
    hidden_size: HiddenSize = None,
    seeds: Seeds = None,
    output: Output = None,
    plot: Plot = True,
) -> None:
    _run_probe(context)


@app.command(epilog="Example: gatework probe reverse-copy --length 10 --length 30 --steps 2000")
def reverse_copy(
    context: Context,
    cells: Cells = None,
    lengths: Annotated[list[int] | None, Option("--length", help="Sequence length. Repeatable.")] = None,
    embedding_sizes: Annotated[list[int] | None, Option("--embedding-size", help="Repeatable.")] = None,
    vocabulary: Annotated[int | None, Option(help="Vocabulary size.")] = None,
    parameters: Annotated[int | None, Option(help="Parameter budget of each network.")] = None,
    rank: Annotated[int | None, Option(help="Rank of the Mogrifier's matrices; 0 is full rank.")] = None,
    steps: Steps = None,
    seeds: Seeds = None,
    output: Output = None,
    plot: Plot = True,
) -> None:
    """Loss on reversing a sequence, by length and embedding size."""
    _run_probe(context)


@app.command("mogrifier", epilog="Example: gatework probe mogrifier book.txt --cell gru")
def ablate_mogrifier(
    context: Context,
    text: Annotated[str, Argument(metavar="FILE", help="The corpus: plain or gzipped text.")],
    valid: Annotated[str | None, Option(metavar="FILE", help="Validation text.")] = None,
    cells: Cells = None,
    unit: Annotated[str, Option(help="word, char or byte.")] = "char",
    hidden_size: Annotated[int | None, Option(help="Of the LSTM; sets the parameter budget.")] = None,
    embedding_size: Annotated[int | None, Option(help="Token embedding size.")] = None,
    rank: Annotated[int | None, Option(help="Rank of the Mogrifier's matrices.")] = None,
    steps: Steps = None,
    seeds: Seeds = None,
    encoding: EncodingOption = "utf-8",
    output: Output = None,
    plot: Plot = True,
) -> None:
    """Ablate the Mogrifier's rounds, zigzag and rank on your corpus."""
    _run_probe(context)


def _run_probe(context: Context) -> None:
    """Call the probe named by the command. Omitted options take the probe's defaults."""
    from gatework.report import save_plot
    from gatework.report.files import validate_plot_path

    name = str(context.info_name)
    options = {key: value for key, value in context.params.items() if value not in (None, (), [])}
    output, plot = options.pop("output", f"{name}.svg"), options.pop("plot")
    if plot:
        validate_plot_path(output)
    from gatework import probes

    for cell in options.get("cells", ()):
        allow_local_import(cell)
    with show_progress(name) as progress:
        result = getattr(probes, name.replace("-", "_"))(**options, progress=progress)
    print_result(result.caption)
    print_table(result.headings, result.rows)
    if plot:
        save_plot(result, output)
        print_notice(f"Wrote {output}.")

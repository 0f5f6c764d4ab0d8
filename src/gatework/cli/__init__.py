"""The `gatework` command. Its modules import torch only when a command runs."""

import io
import sys
from collections.abc import Sequence

import typer

from gatework.cli import classify, demo, export, inspect, lm, probe, qa
from gatework.cli.console import print_notice
from gatework.cli.diagnostics import format_error
from gatework.cli.options import custom_cells

app = typer.Typer(
    help="Recurrent networks at fused-kernel speed, and text tools built on them.",
    epilog="Example: gatework classify train reviews.csv -o reviews.model",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo", epilog="Example: gatework demo -o demo.model")(demo.run_demo)
app.add_typer(classify.app, name="classify")
app.add_typer(lm.app, name="lm")
app.add_typer(qa.app, name="qa", epilog="Example: gatework qa train stories.jsonl -o stories.model")
app.command("inspect")(inspect.inspect_model)
app.add_typer(probe.app, name="probe")
app.command("export", epilog="Example: gatework export reviews.model -o reviews.onnx")(export.export_model)


def main(args: Sequence[str] | None = None) -> None:
    """Run a command. An error that the user can correct prints one message and exits with status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    custom_cells.clear()
    try:
        app(args, prog_name="gatework")
    except Exception as error:
        if (message := format_error(error, custom_cells)) is None:
            raise
        print_notice(f"Error: {message}")
        sys.exit(1)

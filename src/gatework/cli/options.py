"""Arguments and options that several commands share."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A saved model.")]
EncodingOption = Annotated[str, Option(help="The file's encoding, such as cp1252, utf-16 or gb18030.")]
JsonOption = Annotated[bool, Option("--json", help="Write JSON.")]
SeedOption = Annotated[int, Option(help="The same seed gives the same model.")]
CellOption = Annotated[
    str | None, Option(metavar="MODULE:CLASS", help="Your own cell, if the model was trained with one.")
]


custom_cells: list[str] = []  # the running command's "module:Class" arguments, for error messages


def allow_local_import(cell: str | None) -> None:
    """Let `--cell module:Class` name a file in the working directory. Installed modules take precedence."""
    if cell and ":" in cell:
        custom_cells.append(cell)
        sys.path.append(os.getcwd())

"""Validation of the output paths of pages and plots."""

from os import PathLike, fspath
from pathlib import Path

from gatework.errors import StoreError, import_optional
from gatework.store import validate_output_path

OutputPath = str | PathLike[str]

# Written into each file's metadata. An existing file is overwritten only if it has the same signature.
PAGE_SIGNATURE, PLOT_SIGNATURE = "gatework inspect", "gatework probe"


def validate_page_path(path: OutputPath) -> None:
    _validate_signed_path(path, "a page from inspect", f'content="{PAGE_SIGNATURE}">')


def validate_plot_path(path: OutputPath) -> None:
    import_optional("matplotlib", "plots")
    if Path(path).suffix.lower() not in (".svg", ".png"):
        raise StoreError(f"Cannot infer the image format of {path}. Use the suffix .svg or .png.")
    _validate_signed_path(path, "a probe's plot", f"<dc:title>{PLOT_SIGNATURE}<", f"Title\0{PLOT_SIGNATURE}")


def _validate_signed_path(path: OutputPath, description: str, *signatures: str) -> None:
    def has_signature(existing_path: Path) -> bool:
        with existing_path.open("rb") as file:
            header = file.read(1000)
        return any(signature.encode() in header for signature in signatures)

    validate_output_path(fspath(path), description, has_signature)

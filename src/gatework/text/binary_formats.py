"""Readers for Parquet and xlsx files."""

import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gatework.errors import InputError, import_optional
from gatework.text.source import Row, Source


def read_parquet_rows(source: Source, columns: list[str], metadata_columns: set[str]) -> Iterator[Row]:
    """Yield numbered rows. Fill `columns`, and `metadata_columns` with index and temporal columns."""
    parquet = import_optional("pyarrow.parquet", "tables")
    from pyarrow.types import is_temporal

    with _open_seekable(source, "Parquet") as stream:
        file = parquet.ParquetFile(stream)
        schema = file.schema_arrow
        # pandas stores the unnamed index of a filtered or shuffled frame under such a name.
        indices = [i for i, name in enumerate(schema.names) if not re.fullmatch(r"__index_level_\d+__", name)]
        columns += [schema.names[index] for index in indices]
        metadata_columns.update(map(str, (schema.pandas_metadata or {}).get("index_columns", [])))
        metadata_columns.update(field.name for field in schema if is_temporal(field.type))
        batches = (batch.select(indices).columns for batch in file.iter_batches(batch_size=1024))
        yield from enumerate((list(row) for batch in batches for row in zip(*map(_convert_array, batch))), 1)


def _convert_array(array: Any) -> list[Any]:
    try:
        return array.to_pylist()
    except (ValueError, OverflowError):  # datetime has no nanoseconds, years after 9999 or unknown zones
        options = {"top_level_indent": 0, "skip_new_lines": True, "container_window": 2**30}
        return [
            array[i : i + 1].to_string(**options)[1:-1] if x.is_valid else None for i, x in enumerate(array)
        ]


def read_xlsx_rows(source: Source, notices: list[str]) -> Iterator[Row]:
    """Yield the rows of the first visible sheet."""
    excel = import_optional("openpyxl.reader.excel", "tables")
    from openpyxl.cell.text import Text
    from openpyxl.xml.functions import fromstring

    with _open_seekable(source, "xlsx") as stream:
        reader = excel.ExcelReader(stream, read_only=True, data_only=True)
        reader.read()
        # openpyxl drops `x005F_` from shared strings, which makes a literal `_x0041_` look like an escape.
        if any("_" in text for text in reader.shared_strings):
            nodes = fromstring(reader.archive.read(reader.package.find(excel.SHARED_STRINGS).PartName[1:]))
            reader.shared_strings[:] = [Text.from_tree(node).content for node in nodes.iterfind("{*}si")]
        sheet, *other_sheets = (sheet for sheet in reader.wb.worksheets if sheet.sheet_state == "visible")
        if other_sheets:
            notices.append(f"read only the first sheet, {sheet.title!r}")
        sheet.reset_dimensions()  # some writers record too small a range, which would truncate the table
        errors: list[str] = []
        for row_number, row in enumerate(sheet.iter_rows(), 1):
            if not errors and (errors := [cell.value for cell in row if cell.data_type == "e"]):
                notices.append(f"kept formula errors as text (the first is {errors[0]} on line {row_number})")
            yield row_number, list(map(_get_xlsx_value, row))


def _get_xlsx_value(cell: Any) -> Any:
    value = cell.value
    if type(value) is int and value >= 0 and re.fullmatch("00+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))  # 007 is stored as 7 with the format 000
    if isinstance(value, str) and "_x" in value:
        from openpyxl.utils.escape import unescape

        # Each escape is one UTF-16 code unit, so surrogate pairs must be recombined.
        return (
            unescape(value)
            .encode("utf-16", "surrogatepass")
            .decode("utf-16", "replace")
            .replace("\r\n", "\n")
        )
    return value


@contextmanager
def _open_seekable(source: Source, format_name: str) -> Iterator[Any]:
    try:
        # A gzip stream reports that it is seekable even on a pipe.
        is_seekable = source.stream.seekable() and not isinstance(source.stream, gzip.GzipFile)
        yield source.stream if is_seekable else io.BytesIO(source.stream.read())
    except MemoryError:
        raise
    except Exception as error:  # pyarrow and openpyxl raise many unrelated types for a corrupt file
        message = f"{source.name}: not a readable {format_name} file ({error}). Save it again."
        raise InputError(message) from error

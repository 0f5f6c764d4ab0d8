"""An ambiguous file raises an error, and the option that the error names resolves it."""

import gzip
import io
import json
import os

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from gatework.text import InputError
from gatework.text.output import RowWriter
from gatework.text.table import ReadOptions, open_table

NAMED_LABEL_ROWS = [[f"the room number {i} was fine", "pos" if i % 2 else "neg"] for i in range(20)]
NUMERIC_LABEL_ROWS = [[text, str(i % 2)] for i, (text, _) in enumerate(NAMED_LABEL_ROWS)]


def join_rows(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(content, name="a.csv", **options):
        if content is not None:
            (tmp_path / name).write_text(content, encoding="utf-8")
        with open_table(tmp_path / name, ReadOptions(**options), allow_plain_text=True) as table:
            rows = [cells for _, cells in table.rows]
        read_rows.notices = "\n".join(table.notices)
        return rows

    return read_rows


@pytest.mark.parametrize("ragged_row", [["no label here"], ["a trailing tab", "pos", ""]])
def test_unpaired_quotes_in_ragged_tsv_do_not_join_rows(read_rows, ragged_row):
    rows = [
        ['"opens here', "pos"],
        *NAMED_LABEL_ROWS[:5],
        ragged_row,
        *NAMED_LABEL_ROWS[5:],
        ['a nail of 5"', "neg"],
    ]
    actual = read_rows(join_rows([["text", "label"], *rows], "\t"), "a.tsv")
    assert [row[0] for row in actual] == [row[0] for row in rows]
    assert ("fewer fields than the header (the first is line 8)" in read_rows.notices) == (
        len(ragged_row) == 1
    )


def test_tsv_field_can_contain_line_break(read_rows):
    assert read_rows('id\ttext\tlabel\n1\t"two\nlines"\tpos\n', "a.tsv") == [["1", "two\nlines", "pos"]]
    assert "lines 2 to 3" in read_rows.notices


def test_multiline_quotes_in_single_column_require_delimiter(read_rows):
    content = 'text\n"opens\nplain\nnail of 5"\nlast\n'
    with pytest.raises(InputError, match="a.tsv, line 2.*--delimiter none"):
        read_rows(content, "a.tsv")
    assert read_rows(content, "a.tsv", delimiter="none") == [['"opens'], ["plain"], ['nail of 5"'], ["last"]]
    assert read_rows(content, "a.tsv", delimiter=",") == [["opens\nplain\nnail of 5"], ["last"]]


@pytest.mark.parametrize("names", [[], ["1", "2"]])
@pytest.mark.parametrize(
    "rows",
    [
        [["the first real text is here", "NA"], *NUMERIC_LABEL_ROWS],
        [["where is the lift please", "question"], *NAMED_LABEL_ROWS],
        [["What did you think of your stay?", "Overall mood"], *NAMED_LABEL_ROWS],
        [["0", "1"], *NAMED_LABEL_ROWS],
    ],
)
def test_ambiguous_first_row_requires_header_option(read_rows, rows, names):
    with pytest.raises(InputError, match="a.csv, line 1.*--header.*--no-header"):
        read_rows(join_rows(rows), text_columns=names)
    assert read_rows(join_rows(rows), text_columns=names, header=False) == rows
    assert read_rows(join_rows(rows), text_columns=names, header=True) == rows[1:]


@pytest.mark.parametrize(
    "rows", [[["feedback", "stars"], *NUMERIC_LABEL_ROWS], [["question"], ["nice room"]]]
)
def test_inferred_header_is_reported(read_rows, rows):
    assert read_rows(join_rows(rows)) == rows[1:]
    assert "took line 1 as the header; add --no-header" in read_rows.notices


@pytest.mark.parametrize(
    "rows",
    [
        [*NAMED_LABEL_ROWS[:9], ["comment", "question"], *NAMED_LABEL_ROWS[9:]],
        [["nice room"], ["text"], ["last one"]],
    ],
)
def test_conventional_names_in_data_are_not_a_header(read_rows, rows):
    assert read_rows(join_rows(rows)) == rows


@pytest.mark.parametrize(
    "texts",
    [
        ["nice room", "bad room", "the room was awful, and dirty", "the bed was lovely and soft, thanks"],
        ["awful, dirty and rude", "great, would come again", "fine"],
        ["awful, thanks", "great, thanks", "fine"],
        ["awful and rude, 2", "great, would come again"],
    ],
)
def test_commas_in_single_column_require_delimiter(read_rows, texts):
    with pytest.raises(InputError, match="a.csv, line.*--delimiter none"):
        read_rows("\n".join(texts))
    assert read_rows("\n".join(texts), delimiter="none") == [[text] for text in texts]


def test_ambiguous_delimiter_requires_option(read_rows):
    rows = [[text + ", really", label] for text, label in NAMED_LABEL_ROWS]
    with pytest.raises(InputError, match="line 1.*';' or ','.*--delimiter"):
        read_rows(join_rows(rows, ";"))
    assert read_rows(join_rows(rows, ";"), delimiter=";") == read_rows(join_rows(rows, "\t"), "a.tsv") == rows
    assert read_rows(join_rows(rows, "\t"), "a.txt", delimiter="tab") == rows
    with pytest.raises(InputError, match="Give one character"):
        read_rows(join_rows(rows), delimiter="comma")


def test_ambiguous_title_requires_column_name(read_rows):
    content = "Topic,Hotel reviews\nreview,stars\n" + join_rows(NUMERIC_LABEL_ROWS)
    with pytest.raises(InputError, match="line 1.*--text-column"):
        read_rows(content)
    assert read_rows(content, text_columns=["review"]) == NUMERIC_LABEL_ROWS


@pytest.mark.parametrize("name, first", [("a.train", "no label here\n"), ("a.csv", "")])
def test_fasttext_lines_are_not_split_at_commas(read_rows, name, first):
    rows = read_rows(first + "__label__a one, two\n__label__b three, four\n", name)
    assert rows[-2:] == [["one, two", "a"], ["three, four", "b"]]


def test_plain_text_is_distinguished_from_parquet_and_utf16(read_rows):
    assert read_rows("PAR1 is a gene\n", "a.txt") == [["PAR1 is a gene"]]
    with pytest.raises(InputError, match="line 1.*--encoding utf-16-le"):
        read_rows("hello\n".encode("utf-16-le").decode(), "a.txt")


def test_json_and_xlsx_labels_keep_their_spelling(read_rows, tmp_path):
    labels = ["1.10", "1.1", "1e2", "true"]
    assert read_rows("".join(f'{{"label": {label}}}\n' for label in labels), "a.jsonl") == [
        [x] for x in labels
    ]
    book = openpyxl.Workbook()
    for row in [("text", "label"), ("a", 7), ("b", 7)]:
        book.active.append(row)
    book.active["B2"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert read_rows(None, "a.xlsx") == [["a", "007"], ["b", 7]]


def test_unpaired_quotes_in_tsv_row_do_not_join_fields(read_rows):
    rows = [['"Big news', 'a nail of 5"', "pos"], ["a", '"quoted\ttab"', "neg"]]
    actual = read_rows(join_rows([["title", "text", "label"], *rows], "\t"), "a.tsv")
    assert actual == [rows[0], ["a", "quoted\ttab", "neg"]]


def test_xlsx_line_breaks_and_errors_are_read(read_rows, tmp_path):
    book = openpyxl.Workbook()
    for row in [("text", "label"), ("one_x000D_\ntwo", "#N/A")]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert read_rows(None, "a.xlsx") == [["one\ntwo", "#N/A"]]
    assert "#N/A on line 2" in read_rows.notices


def test_gzipped_parquet_is_read_from_pipe(monkeypatch):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"]}), data)
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(gzip.compress(data.getvalue()))
    with open(reader) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        with open_table("-", ReadOptions()) as table:
            assert list(table.rows) == [(1, ["a"])]


def render_rows(path, as_json=False):
    out = io.StringIO()
    with open_table(path, ReadOptions()) as table:
        writer = RowWriter(table, ["new"], out, as_json)
        for _, cells in table.rows:
            writer.write_row(cells, ["x"])
    return out.getvalue()


def test_json_lines_are_copied_unchanged(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id":12345678901234567890.12,"z":1e999}\n{"k": {"a": 1}} \n{ }\n')
    assert render_rows(tmp_path / "a.jsonl").splitlines() == [
        '{"id":12345678901234567890.12,"z":1e999, "new": "x"}',
        '{"k": {"a": 1}, "new": "x"}',
        '{"new": "x"}',
    ]


def test_json_output_has_no_nan(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"f": [float("nan"), float("inf")]}), tmp_path / "a.parquet")
    lines = render_rows(tmp_path / "a.parquet", as_json=True).splitlines()
    assert [json.loads(line)["f"] for line in lines] == [None, "inf"]

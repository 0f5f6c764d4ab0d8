import csv
import io

import pytest

from gatework.text.escape import escape_control_characters, escape_formula


def test_control_characters_are_escaped():
    assert escape_control_characters("a\x1b[2J\x9b\u202eé\n", keep="\n") == "a\\x1b[2J\\x9b\\u202eé\n"


@pytest.mark.parametrize("prefix", ["", " ", "\t", "\r"])
@pytest.mark.parametrize(
    "cell",
    [
        *("=1+1", "＝1", "@SUM(A1)", '+HYPERLINK("x")', "-1+sum(1,2)", "+ SUM (1)", "+СУММ(1)", "+\nSUM(1)"),
        *("+A1", "-$B$2*2", "-2+a1", "@A1:B2", "+A:A", "+Sheet1!A1", "+'My sheet'!A1", "-Table1[price]"),
        *("+cmd|' /C calc'!A0", "-2+3+cmd|'/C calc'!'A1'", "@cmd | '/C calc' ! A0", "+app|topic!item"),
    ],
)
def test_executable_cell_is_escaped(prefix, cell):
    escaped = escape_formula(prefix + cell)
    assert escaped.startswith("'") and escaped.replace("'", "") == (prefix + cell).replace("'", "")


@pytest.mark.parametrize(
    "cell",
    [
        *("", "-", "-1", "-1,5", "-2e-3", "-2E3", "007", "a=b", "f(x)", "-Kq3xZ", "--verbose", "-2+3"),
        *("+44 20 7946 0000", "+1 (555) 010-0000", "+44(0)20", "@sample_user", "@user123", "a;-b"),
        *("@user thanks (really)!", "@user see row A1 | wow!", "List:\n- one\n- two\nf(x)", "Title\n====="),
    ],
)
def test_inert_cell_is_unchanged(cell):
    assert escape_formula(cell) == cell


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_cell_is_executable_under_another_delimiter(delimiter):
    stream = io.StringIO()
    texts = ["nice;=1+1;x", "a\t=2+2", "a\n=3+3", 'a;"=4+4";', " =5+5", "\t=6+6", "a;@SUM(1)"]
    csv.writer(stream).writerows(["1", escape_formula(text)] for text in texts)
    cells = [cell for row in csv.reader(io.StringIO(stream.getvalue()), delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "@"))]

"""End-to-end tests of the classifier's commands."""

import csv
import io
import json
import re
import subprocess
import sys
import urllib.request

import pandas as pd
import pytest
from sklearn.metrics import f1_score

import gatework as gw
from gatework.cli import main
from tests.classify.synthetic_data import make_order_data, make_tag_data, make_topic_data
from tests.support import full_run_only

SIZE_OPTIONS = ["--embedding-size", "16", "--hidden-size", "16"]


def write_csv(path, rows, header=("text", "label")):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli")
    texts, labels = make_topic_data(200)
    data = write_csv(
        directory / "train.csv", zip(texts, [{"tech": "-1"}.get(label, label) for label in labels])
    )
    with pytest.raises(SystemExit, match="0"):
        main(
            ["classify", "train", str(data), "-o", str(directory / "a.model"), "--epochs", "6", *SIZE_OPTIONS]
        )
    return directory / "a.model"


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(*args, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, args)))
        output = capsys.readouterr()
        assert exit_info.value.code == status, output.err
        return output

    return run_command


def run_python(*args, **options):
    process = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process


def test_eval_counts_unseen_labels_as_errors(run_command, model):
    rows = [
        ("the pasta", "food"),
        ("a goal", "sport"),
        ("the soup", "sport"),
        ("a chip", "new"),
        ("no label", ""),
    ]
    output = run_command("classify", "eval", model, write_csv("test.csv", rows), "--json")
    report = json.loads(output.out)
    assert (report["accuracy"], report["examples"], report["unseen_labels"]) == (0.5, 4, {"new": 1})
    f1 = f1_score(["food", "sport", "sport", "new"], ["food", "sport", "food", "-1"], average="macro")
    assert report["macro_f1"] == pytest.approx(f1)
    assert report["labels"]["food"] == {"precision": 0.5, "recall": 1, "f1": 2 / 3, "examples": 1}
    assert {mistake["line"] for mistake in report["mistakes"]} == {4, 5}
    assert "unseen in training" in output.err and "no label (the first is line 6)" in output.err


@pytest.mark.parametrize("classes, written", [([False, True], ["false", "TRUE"]), ([0.0, 1.0], ["0", "1.0"])])
def test_eval_matches_file_spellings_of_python_labels(run_command, classes, written):
    texts = ["bad room", "nice view"]
    gw.TextClassifier(cell="none", epochs=2).fit(texts * 10, classes * 10).save("a.model")
    out = run_command("classify", "eval", "a.model", write_csv("test.csv", zip(texts, written)), "--json").out
    assert json.loads(out)["accuracy"] == 1


def test_header_and_delimiter_options_are_applied(run_command, model, tmp_path):
    (tmp_path / "in.csv").write_text("the pasta, and then the soup;food\nwhat a goal, in that match;sport\n")
    assert "--delimiter" in run_command("classify", "eval", model, "in.csv", status=1).err
    for option, rows in [("--no-header", 2), ("--header", 1)]:
        layout = [option, "--delimiter", ";", "--text-column", 1]
        assert (
            json.loads(run_command("classify", "eval", model, "in.csv", "--json", *layout).out)["examples"]
            == rows
        )
        out = run_command("classify", "predict", model, "in.csv", *layout).out
        assert out.count("\n") == 2 and ("predicted_label" in out) == (option == "--header")


def test_eval_escapes_markup_and_control_characters(run_command, model):
    out = run_command("classify", "eval", model, write_csv("test.csv", [("[/b] \x1b[2J soup", "[red]x")])).out
    assert "[/b] \\x1b[2J soup" in out and "[red]x" in out and "\x1b" not in out


def test_predict_preserves_rows_and_columns(run_command, model):
    rows = [("007", "=pasta()", "-1.5"), ("2", "", "@x"), ("3", "a\nlaptop", "")]
    out = run_command(
        "classify", "predict", model, write_csv("in.csv", rows, ("id", "text", "probability"))
    ).out
    header, *actual = csv.reader(io.StringIO(out))
    assert header == ["id", "text", "probability", "predicted_label", "probability_"]
    assert [row[:3] for row in actual] == [
        ["007", "'=pasta()", "-1.5"],
        ["2", "", "@x"],
        ["3", "a\nlaptop", ""],
    ]
    assert (actual[0][3], actual[2][3]) == ("food", "-1")


def test_predict_json_lines_with_top_k_and_threshold(run_command, model, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "soup salad", "tags": [1]}\n')
    row = json.loads(run_command("classify", "predict", model, "in.jsonl", "-k", 2, "--threshold", 0.5).out)
    assert (row["tags"], row["predicted_label"], row["predicted_label_2"]) == ([1], "food", None)


def test_predict_writes_one_line_per_stdin_line_without_torch(model):
    lines = ["a goal, then", "", '"soup'] * 5500  # more than one chunk
    command = "-X", "importtime", "-m", "gatework.cli", "classify", "predict", model
    process = run_python(*command, input="\n".join(lines))
    assert "numpy" in process.stderr and not re.search(r"\| +(torch|sklearn|scipy)\b", process.stderr)
    labels = [line.split("\t")[0] for line in process.stdout.splitlines()]
    assert len(labels) == len(lines) and set(labels[::3]) == {"sport"} and set(labels[2::3]) == {"food"}


def test_validation_file_is_scored_but_not_trained_on(run_command):
    write_csv("train.csv", zip(*make_topic_data(100)))
    write_csv(
        "valid.csv", [("the pasta", "food"), ("the pasta", "food"), ("the pasta", "food"), ("a goal", "tech")]
    )
    out = run_command(
        "classify",
        "train",
        "train.csv",
        "-o",
        "a.model",
        "--valid",
        "valid.csv",
        "--epochs",
        4,
        *SIZE_OPTIONS,
    ).out
    assert "Trained on 100 texts" in out and "75.0%" in out


@pytest.mark.parametrize(
    "args, message",
    [
        ("classify train one.csv -o MODEL", "one.csv, line 2: every text has the label 'x'"),
        ("classify train one.csv -o MODEL --text-column body", "no column 'body'"),
        ("classify train one.csv -o MODEL --encoding klingon", "Unknown --encoding"),
        ("classify train one.csv -o one.csv", "left alone"),
        ("classify train one.csv -o no/a.model", "Cannot write no/a.model"),
        ("classify train gone.csv -o MODEL", "gone.csv: No such file"),
        ("classify eval one.csv one.csv", "not a Gatework model"),
        ("classify predict gone.model", "gone.model: No such file"),
        ("export MODEL -o MODEL", "left alone"),
    ],
)
def test_errors_are_one_line_and_leave_files_unchanged(run_command, model, tmp_path, args, message):
    files = write_csv(tmp_path / "one.csv", [("a", "x")]), model
    before = [path.read_bytes() for path in files]
    output = run_command(*(model if arg == "MODEL" else arg for arg in args.split()), status=1)
    assert message in output.err and output.err.count("\n") == 1 and not output.out
    assert [path.read_bytes() for path in files] == before


def test_help_does_not_import_torch():
    imports = run_python("-X", "importtime", "-m", "gatework.cli", "--help").stderr
    assert "typer" in imports and not re.search(r"\b(torch|sklearn|numpy)\b", imports)


@full_run_only
def test_torchrun_trains_one_model(tmp_path):
    data, path = write_csv(tmp_path / "train.csv", zip(*make_order_data(400))), tmp_path / "a.model"
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    out = run_python(
        *torchrun, "-m", "gatework.cli", "classify", "train", data, "-o", path, *SIZE_OPTIONS
    ).stdout
    assert out.count("Trained on") == 1
    assert gw.load(path).score(*make_order_data(200, seed=1)) > 0.95


def test_demo_trains_accurate_model(run_command):
    out = run_command("demo").out
    assert float(re.search(r"held-out docstrings: ([\d.]+)%", out)[1]) > 80
    assert gw.load("demo.model").predict(["Parse an XML document"]) == ["xml"]


TICKETS = [(f"{text} {i}", text.split()[0]) for i in range(10) for text in ("refund my money", "parcel lost")]
TICKET_HEADER = ("subject", "text", "queue", "label")
TICKET_ROWS = [(subject, "see the subject", queue, i // 2 % 2) for i, (subject, queue) in enumerate(TICKETS)]


@pytest.fixture(scope="module")
def ticket_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tickets")
    data, path = write_csv(directory / "train.csv", TICKET_ROWS, TICKET_HEADER), directory / "a.model"
    columns = ["--text-column", "1", "--label-column", "queue"]
    with pytest.raises(SystemExit, match="0"):
        main(["classify", "train", str(data), "-o", str(path), "--cell", "none", *columns, *SIZE_OPTIONS])
    return path


@pytest.fixture
def predict_stdin(run_command, ticket_model, tmp_path, monkeypatch):
    def predict_stdin(content, *options, status=0):
        (tmp_path / "stdin").write_text(content)
        with open(tmp_path / "stdin") as stdin:
            monkeypatch.setattr("sys.stdin", stdin)
            return run_command("classify", "predict", ticket_model, *options, status=status)

    return predict_stdin


def test_eval_and_predict_use_training_columns(run_command, ticket_model):
    write_csv("a.csv", [row[::-1] for row in TICKET_ROWS], [name.title() for name in TICKET_HEADER[::-1]])
    assert json.loads(run_command("classify", "eval", ticket_model, "a.csv", "--json").out)["accuracy"] == 1
    rows = csv.DictReader(io.StringIO(run_command("classify", "predict", ticket_model, "a.csv").out))
    assert [row["predicted_label"] for row in rows] == [queue for _, queue in TICKETS]
    assert not re.search(rb"train\.csv|money|tickets", ticket_model.read_bytes())


@pytest.mark.parametrize("option, accuracy", [("--text-column=text", 0.5), ("--label-column=label", 0)])
def test_options_override_training_columns(run_command, ticket_model, option, accuracy):
    output = run_command(
        "classify", "eval", ticket_model, write_csv("a.csv", TICKET_ROWS, TICKET_HEADER), "--json", option
    )
    assert json.loads(output.out)["accuracy"] == accuracy


def test_missing_training_columns_are_reported(run_command, ticket_model):
    output = run_command(
        "classify", "eval", ticket_model, write_csv("a.csv", TICKETS, ("message", "category"))
    )
    assert (
        "Accuracy 100" in output.out
        and "'message' as the text; the model was trained on ['subject']" in output.err
    )
    # The training file also had columns with these names, so they are not substitutes.
    output = run_command("classify", "eval", ticket_model, write_csv("a.csv", TICKETS), status=1)
    assert "trained on ['subject']" in output.err and "--text-column" in output.err


def test_joined_columns_of_headerless_file_are_remembered(run_command):
    rows = [(queue, "a ticket", subject) for subject, queue in TICKETS]
    columns = ["--no-header", "--text-column=2", "--text-column=3", "--label-column=1"]
    run_command(
        "classify", "train", write_csv("a.csv", rows[1:], rows[0]), "-o", "a.model", "--cell=none", *columns
    )
    assert "Accuracy 100.0% on 20" in run_command("classify", "eval", "a.model", "a.csv").out


def test_inferred_positions_are_not_applied_to_reordered_file(run_command):
    rows = [row[::-1] for row in TICKETS]
    run_command(
        "classify", "train", write_csv("a.csv", TICKETS[1:], TICKETS[0]), "-o", "a.model", "--cell=none"
    )
    assert (
        "Accuracy 100"
        in run_command("classify", "eval", "a.model", write_csv("b.csv", rows[1:], rows[0])).out
    )


def test_series_names_are_remembered(run_command):
    frame = pd.read_csv(write_csv("a.csv", TICKET_ROWS, TICKET_HEADER))
    gw.TextClassifier(cell="none").fit(frame[["subject"]], frame["queue"]).save("a.model")
    assert "Accuracy 100" in run_command("classify", "eval", "a.model", "a.csv").out


@pytest.mark.parametrize(
    "labels, message",
    [(["4", "27", "4,27"], "line 4: '4,27'"), ([1, *(i / 7 for i in range(1, 9))], "line 3")],
)
def test_train_reports_line_of_invalid_label(run_command, labels, message):
    data = write_csv("a.csv", [("some text", label) for label in labels])
    assert f"a.csv, {message}" in run_command("classify", "train", data, "-o", "a.model", status=1).err


@pytest.mark.parametrize(
    "content",
    [
        "id,subject\n7,parcel lost\n8,refund my money\n",
        "id, subject\n7, parcel lost\n8, refund my money\n",
        "Export\n\nid;message\n7;parcel lost\n8;refund, my money\n",
        "subject\nparcel lost\nrefund my money\n",
        "7\tparcel lost\n8\trefund my money\n",
        '{"subject": "parcel lost"}\n{"subject": "refund my money"}\n',
    ],
)
def test_table_on_stdin_is_read_as_table(predict_stdin, content):
    lines = predict_stdin(content, "--json").out.splitlines()
    rows = [json.loads(line) for line in lines]
    assert [row["predicted_label"] for row in rows] == ["parcel", "refund"]
    assert "parcel lost" in [str(cell).strip() for cell in rows[0].values()]


def test_ambiguous_stdin_requires_option(predict_stdin):
    content = "ref,words\na7,parcel lost\nb8,refund my money\n"
    assert "--delimiter none" in predict_stdin(content, status=1).err
    assert re.fullmatch(r"(\w+\t[\d.]+\n){3}", predict_stdin(content, "--delimiter", "none").out)


@pytest.mark.parametrize(
    "content",
    ["lost, sadly\nrefund, please\n", "refund 1,000\nrefund 2,500\n", "message\nparcel\n", "subject\n"],
)
def test_prose_on_stdin_is_read_as_lines(predict_stdin, content):
    output = predict_stdin(content)
    assert output.out.count("\t") == content.count("\n") and not output.err


def test_predict_escapes_only_executable_cells_and_reports_count(predict_stdin):
    identifiers = ["-Kq3xZ", "@sample_user", "+44 20 7946 0000", "=1+1", "@SUM(A1)"]
    output = predict_stdin("id,subject\n" + "".join(f"{identifier},parcel\n" for identifier in identifiers))
    assert [row["id"] for row in csv.DictReader(io.StringIO(output.out))] == [
        *identifiers[:3],
        "'=1+1",
        "'@SUM(A1)",
    ]
    assert "escaped 2 cells" in output.err


def test_predict_writes_tsv_as_tsv(run_command, model, tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\ta 5" pasta, then\n2\t"goal\tmatch"\n')
    lines = run_command("classify", "predict", model, "a.tsv").out.splitlines()
    expected = ["id\ttext\tpredicted_label", '1\ta 5" pasta, then\tfood', '2\t"goal\tmatch"\tsport']
    assert [line.rpartition("\t")[0] for line in lines] == expected


def test_multi_label_commands_remember_separator(run_command):
    texts, label_sets = make_tag_data(200)
    codes = [[str(len(label) * ord(label[0])) for label in labels] for labels in label_sets]
    write_csv("a.csv", zip(texts, map(",".join, codes)))
    train = "classify", "train", "a.csv", "-o", "a.model", "--cell=none", *SIZE_OPTIONS
    assert "--label-separator" in run_command(*train, status=1).err
    assert "3 labels (multi-label)" in run_command(*train, "--label-separator", ",", "--valid", "a.csv").out
    report = json.loads(run_command("classify", "eval", "a.model", "a.csv", "--json").out)
    assert report["macro_f1"] == report["micro_f1"] == 1 and report["examples"] == 200
    assert "micro F1 1.000" in run_command("classify", "eval", "a.model", "a.csv").out
    rows = csv.DictReader(io.StringIO(run_command("classify", "predict", "a.model", "a.csv").out))
    assert [sorted(filter(None, row["predicted_labels"].split(","))) for row in rows] == list(
        map(sorted, codes)
    )
    lines = run_command("classify", "predict", "a.model", "a.csv", "--json").out.splitlines()
    assert [sorted(json.loads(line)["predicted_labels"]) for line in lines] == list(map(sorted, codes))


def test_eval_prints_report_of_evaluate(run_command, model):
    texts, labels = make_topic_data(20, seed=1)
    report = json.loads(
        run_command("classify", "eval", model, write_csv("a.csv", zip(texts, labels)), "--json").out
    )
    expected = gw.load(model).evaluate(texts, labels)
    assert report.keys() == expected.keys() and report["labels"] == expected["labels"]
    assert re.search(
        r"Threshold +Coverage +Accuracy *\n0 +100.0%", run_command("classify", "eval", model, "a.csv").out
    )


def test_train_applies_weights_and_reports_baseline(run_command):
    texts, labels = make_topic_data(100)
    rows = [*zip(texts, labels, [0] * 100), *zip(texts, ["a"] * 80 + ["b"] * 20, [1] * 100)]
    write_csv("a.csv", rows, ("text", "queue", "weight"))
    options = "--cell=none", "--weight-column=weight", "--class-weight", '{"b": 1.5}', *SIZE_OPTIONS
    out = run_command("classify", "train", "a.csv", "-o", "a.model", *options).out
    assert "with 2 labels" in out and "majority-class baseline: 80.0%" in out and "no better" in out


def test_audit_lists_wrong_label_with_line(run_command):
    write_csv("a.csv", [*zip(*make_topic_data(60)), ("=the pasta", "sport")])
    header, first, *_ = csv.reader(io.StringIO(run_command("classify", "audit", "a.csv", "--folds=3").out))
    assert header == ["line", "label", "suggested_label", "score", "text"]
    assert first[:3] + first[4:] == ["62", "sport", "food", "'=the pasta"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM handler")
def test_serve_listens_on_loopback_and_stops_on_sigterm(model):
    command = [sys.executable, "-m", "gatework.cli", "classify", "serve", model, "--port=0", "--engine=numpy"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"{url}/predict", b'{"texts": ["the soup"]}', timeout=30) as response:
                assert json.load(response)["predictions"][0]["label"] == "food"
        finally:
            process.terminate()
        assert process.wait(30) == 0

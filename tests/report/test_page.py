"""The HTML page and the `inspect` command."""

import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

import gatework as gw
from gatework.report.charts import SEQUENTIAL, encode_png, quantize_values
from tests.classify.synthetic_data import make_topic_data
from tests.cli.test_commands import run_command  # noqa: F401
from tests.report.conftest import MARKUP

UNSAFE_TEXT = f'{MARKUP} <img/src=x> "><b &amp; {{{{7*7}}}} 猫が好き \x1b[2J \u202e \udcff soup'


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def decode_png(url):
    return imread(io.BytesIO(base64.b64decode(url.removeprefix("data:image/png;base64,"))))[..., :3]


def test_page_escapes_markup_and_has_no_external_resources(classifier, language_model, reader):
    for result in (
        gw.inspect(classifier, UNSAFE_TEXT, label=MARKUP),
        gw.inspect(language_model, UNSAFE_TEXT, at=2),
        gw.inspect(reader, [UNSAFE_TEXT], question=UNSAFE_TEXT),
    ):
        page = ParsedPage(result.html().encode().decode())
        assert UNSAFE_TEXT.split("\x1b")[0] + r"\x1b[2J \u202e \udcff soup" in page.text
        assert not {"script", "link", "iframe"} & {tag for tag, _ in page.tags}
        assert all(
            attributes["src"].startswith("data:") for _, attributes in page.tags if "src" in attributes
        )
        assert "url(" not in result.html() and "//" not in page.text
        assert any(attributes.get("lang") == "ja" for _, attributes in page.tags)
        ((tag, frame),) = ParsedPage(result._repr_html_()).tags
        assert tag == "iframe" and frame["srcdoc"] == result.html()


@pytest.mark.parametrize("width", [1, 4, 7])
def test_png_decodes_to_colormap_colors(width):
    values = np.random.default_rng(width).integers(15, size=(5, width), dtype=np.uint8)
    colors = np.array([to_rgb(color) for color in SEQUENTIAL])
    np.testing.assert_allclose(decode_png(encode_png(values, SEQUENTIAL)), colors[values], atol=1e-6)


def test_heatmap_pixels_match_gate_values(language_model):
    result = gw.inspect(language_model, "the cat is red and purrs\n" * 40)
    images = [attributes for tag, attributes in ParsedPage(result.html()).tags if tag == "img"]
    actual = np.concatenate([decode_png(i["src"]) for i in images if i["alt"].startswith("Forget gate")][::2])
    colors = np.array([to_rgb(color) for color in SEQUENTIAL])
    expected = colors[quantize_values(result.lanes[0].steps["f"], 0, 1)]
    assert actual.shape == (280, 24, 3)
    np.testing.assert_allclose(np.sort(actual, 1), np.sort(expected, 1), atol=1e-6)  # the units are reordered


def test_page_size_is_bounded_for_long_text(classifier):
    result = gw.inspect(classifier, " ".join(make_topic_data(720)[0]))
    assert len(result.tokens) > 5000 and len(result.html()) < 2_000_000


def test_single_token_text_renders(classifier, language_model):
    assert "No step comes before" in gw.inspect(language_model, "the").html()
    assert "nan" not in ParsedPage(gw.inspect(classifier, "☃").html()).text


def test_inspect_command_writes_page_and_protects_other_files(run_command, classifier, reader, tmp_path):  # noqa: F811
    classifier.save(tmp_path / "a.model")
    page = tmp_path / "a.html"
    run_command("inspect", "a.model", "so café\nsoup", "-o", page)
    expected_html = page.read_text("utf-8")
    assert expected_html == gw.inspect(classifier, "so café\nsoup").html()
    (tmp_path / "a.txt").write_bytes("so café\r\nsoup\r\n".encode("utf-8-sig"))
    run_command("inspect", "a.model", "--file", "a.txt", "-o", page)
    assert page.read_text("utf-8") == expected_html

    for arguments, message in [
        (["-o", page], "either a text"),
        (["soup", "-o", "a.model"], "left alone"),
        (["--file", "a.txt", "-o", "a.txt"], "left alone"),
        (["--file", page, "-o", page], "left alone"),
        (["--file", "b.txt", "-o", page], "b.txt: No such file"),
    ]:
        assert message in run_command("inspect", "a.model", *arguments, status=1).err
    assert page.read_text("utf-8") == expected_html

    reader.save(tmp_path / "b.model")
    run_command("inspect", "b.model", "--file", "a.txt", "--question", "Where is Bo?", "-o", page)
    assert page.read_text("utf-8") == gw.inspect(reader, ["so café", "soup"], question="Where is Bo?").html()

"""The table reader, and count tables as spreadsheets save them."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import r2_score

from nucensus import InputError, conic
from nucensus.formats import tables
from nucensus.jobs.scoring import evaluate_files

HEADER = ",".join(conic.CLASSES)
TRUE_ROWS = [[1, 20, 3, 0, 1, 5], [0, 35, 9, 2, 0, 7], [4, 10, 1, 6, 3, 2], [2, 1200, 0, 1, 1, 9]]
PREDICTED_ROWS = [[1, 22, 3, 1, 1, 5], [0, 30, 9, 2, 1, 6], [3, 10, 2, 6, 3, 2], [2, 1100, 1, 1, 0, 8]]
EXPECTED_R2 = r2_score(TRUE_ROWS, PREDICTED_ROWS)


def format_table(rows=PREDICTED_ROWS, header=HEADER, delimiter=",", format_cell=str, newline="\n"):
    return newline.join([header, *(delimiter.join(map(format_cell, row)) for row in rows)]) + newline


def format_named_table(rows, names, heading="name", order=range(4)):
    return format_table([[names[index], *rows[index]] for index in order], f"{heading},{HEADER}")


@pytest.fixture
def evaluate(run, tmp_path):
    def run_evaluate(predicted_text, true_text=None, encoding="utf-8"):
        (tmp_path / "counts.csv").write_text(true_text or format_table(TRUE_ROWS))
        (tmp_path / "pred.csv").write_bytes(predicted_text.encode(encoding))
        return run("evaluate", tmp_path / "counts.csv", tmp_path / "pred.csv", "--json")

    return run_evaluate


def assert_clean_score(result):
    assert result.status == 0, result.err
    assert json.loads(result.out)["r2"] == pytest.approx(EXPECTED_R2)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + format_table(newline="\r\n"),
        "sep=;\n" + format_table(header=HEADER.replace(",", ";"), delimiter=";", format_cell="{},0".format),
        format_table(header=HEADER.upper().replace(",", "\t"), delimiter="\t", newline="\r"),
        "Counts of May\n\n" + format_table(delimiter=", ", format_cell='"{}"'.format) + ",,,,,\n",
        format_table([[7, *row[::-1]] for row in PREDICTED_ROWS], "," + ",".join(conic.CLASSES[::-1])),
        format_table(format_cell="{:.3f}".format),
        format_table().replace("1100", "1\u00a0100"),
        format_table(PREDICTED_ROWS[:2]) + format_table(PREDICTED_ROWS[2:]),
    ],
)
def test_spreadsheet_variants_give_the_clean_score(evaluate, text):
    assert_clean_score(evaluate(text))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (format_table().replace("plasma", "other"), "no column named plasma"),
        (format_table().replace("22", ""), "line 2: epithelial is ''"),
        (format_table().replace("1100", '"1,100"'), "thousands or a fraction"),
        (format_table().replace(",", ";").replace("1100", "1.000"), "thousands or a fraction"),
        (format_table().replace("22", '"22'), "line 2 has an unbalanced quote"),
        (format_table() + "1,2,3\n", "line 6 has 3 cells"),
        (format_table() + "1,2,3,4,5,6\n", "not the same patches"),
        (format_table(header=HEADER + ",Plasma"), "one column named plasma, got 2"),
        (format_named_table(PREDICTED_ROWS, range(4), "", [2, 0, 1, 3]), "row numbers out of order"),
        (HEADER, "no rows"),
    ],
)
def test_ambiguous_tables_are_rejected_with_the_cause(evaluate, text, cause):
    assert evaluate(text).failed_with(cause)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_other_encodings_are_rejected_by_name(evaluate, encoding):
    assert evaluate(format_table(), encoding=encoding).failed_with("UTF-8")


@pytest.mark.parametrize(
    ("true_names", "predicted_names", "heading"),
    [
        ("dcba", "dcba", "Patch ID"),
        (["a.png", "b.png", "c.png", "d.png"], "ABCD", ""),
        (["007", "012", "300", "041"], [7, 12, 300, 41], "case"),
        (range(4), range(4), ""),
    ],
)
def test_rows_are_paired_by_name(evaluate, true_names, predicted_names, heading):
    predicted_text = format_named_table(PREDICTED_ROWS, predicted_names, heading, [2, 0, 3, 1])
    assert_clean_score(evaluate(predicted_text, format_named_table(TRUE_ROWS, true_names)))


def test_names_take_precedence_over_a_renumbered_index(evaluate):
    true_text = format_named_table(TRUE_ROWS, ["0,a", "1,b", "2,c", "3,d"], ",name")
    assert_clean_score(
        evaluate(format_named_table(PREDICTED_ROWS[::-1], ["0,d", "1,c", "2,b", "3,a"], ",id"), true_text)
    )


def test_patch_info_names_the_rows_of_the_truth(evaluate, tmp_path):
    names = ["a-0", "a-1", "b-0", "b-1"]
    (tmp_path / "patch_info.csv").write_text("\n".join(["Patch Info", *names]))
    assert_clean_score(evaluate(format_named_table(PREDICTED_ROWS, names, order=[3, 1, 2, 0])))


@pytest.mark.parametrize(
    ("true_names", "predicted_names", "cause"),
    [
        ("abcd", "abce", "row named d"),
        ([10, 20, 30, 40], [10, 30, 40, 50], "row named 20"),
        ("aabb", "abab", "distinct name"),
        ("abcd", "abcc", "distinct name"),
    ],
)
def test_unpairable_names_are_rejected(evaluate, true_names, predicted_names, cause):
    result = evaluate(format_named_table(PREDICTED_ROWS, predicted_names), format_named_table(TRUE_ROWS, true_names))
    assert result.failed_with(cause)


@pytest.mark.parametrize("label", [None, "", "Total:", "Gesamt"])
@pytest.mark.parametrize("position", [4, 0])
def test_row_of_sums_is_skipped(evaluate, label, position):
    texts = []
    for rows in PREDICTED_ROWS, TRUE_ROWS:
        rows, names = list(rows), list("abcd")
        rows.insert(position, np.sum(rows, 0).tolist())
        names.insert(position, label)
        texts.append(format_table(rows) if label is None else format_named_table(rows, names, order=range(5)))
    assert_clean_score(evaluate(*texts))
    assert_clean_score(evaluate(texts[0]))


def test_row_that_is_a_sum_by_chance_is_kept(evaluate):
    true_rows = [*TRUE_ROWS[:3], np.sum(TRUE_ROWS[:3], 0).tolist()]
    scores = json.loads(evaluate(format_table(), format_table(true_rows)).out)
    assert scores["r2"] == pytest.approx(r2_score(true_rows, PREDICTED_ROWS))


def test_class_names_skip_comments_and_background(tmp_path):
    path = tmp_path / "classes.txt"
    path.write_bytes("\ufeff# classes\r\nBackground\r\n tumor \r\n\r\nCD8+\r\n".encode())
    assert tables.read_class_names(path) == ("tumor", "CD8+")
    path.write_text("tumor\nTumor")
    with pytest.raises(InputError, match="Tumor is listed twice"):
        tables.read_class_names(path)


def test_oversized_table_is_rejected_before_it_is_read(tmp_path):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(tables.MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match="the limit for a table"):
        tables.read_table(tmp_path / "large.csv", ["name"])


@pytest.fixture(scope="module")
def scratch_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@given(st.lists(st.text('=+-@aé7 ,;"\n|', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=4))
def test_written_cells_are_read_back_unchanged(scratch_directory, cells):
    path = scratch_directory / "cells.csv"
    path.write_text(tables.format_csv([["name", "index"], *([cell, 1] for cell in cells)]), "utf-8")
    assert tables.read_table(path, ["name"]).get_column("name") == cells


FRAGMENTS = [
    *(bytes([byte]) for byte in b",;\t|\"'\n\r .-0\x00\xff"),
    b"1e999",
    b"nan",
    b"9" * 400,
    b"total",
    b"plasma",
]


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 160), st.integers(0, 12), st.sampled_from(FRAGMENTS) | st.binary()), max_size=4)
)
def test_mutated_table_gives_a_finite_score_or_a_one_line_error(scratch_directory, mutations):
    content = format_named_table(PREDICTED_ROWS, "abcd").encode()
    for start, length, fragment in mutations:
        content = content[:start] + fragment + content[start + length :]
    (scratch_directory / "true.csv").write_text(format_named_table(TRUE_ROWS, "abcd"))
    (scratch_directory / "pred.csv").write_bytes(content)
    try:
        evaluation = evaluate_files(scratch_directory / "true.csv", scratch_directory / "pred.csv")
    except InputError as error:
        assert "pred.csv" in str(error)
        assert "\n" not in str(error)
    else:
        assert np.isfinite(evaluation.summarize()["r2"])

"""What spreadsheets, editors and scripts do to a table gives its cells, or an error that names the row."""

import csv
import gzip
import io
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from mamba2_npu.finetune.readers import read_files, read_records
from mamba2_npu.finetune.rows import RowParser
from mamba2_npu.utils.errors import DataError

MERGING = [('"It opens well', "good"), ("dull", "bad"), ("fine", "good"), ('but ends badly"', "bad"), ("fun", "good")]


def joined(rows, delimiter="\t"):
    return "".join(delimiter.join(row) + "\n" for row in [("text", "label"), *rows])


def read(path, content=None, parser=None):
    if content is not None:
        path.write_bytes(content.encode())
    return [tuple(row) for row in read_files([path], parser or RowParser())]


@pytest.mark.parametrize(
    "rows",
    [
        [('"Go," she said', "a"), ('"Great"', "b")],
        [*MERGING, ('a 5" disk', "good")],
        [('ends in a quote"', "a"), ("plain", "b")],
    ],
)
def test_a_tsv_that_was_joined_with_tabs_keeps_its_quotes(tmp_path, rows):
    assert read(tmp_path / "a.tsv", joined(rows)) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", joined(MERGING), "line 2: a quote opens here and closes 3 line"),
        ("a.csv", joined(MERGING, ","), "line 2: a quote opens here"),
        ("a.csv", joined([('"a, ""b"""', "good"), *MERGING], ","), "line 3: a quote opens here"),
        ("a.tsv", joined([MERGING[0], MERGING[3]]), "line 2: a quote opens here"),
        ("a.tsv", 'text\n"one\ntwo"\n', "line 2: a quote opens here"),
        ("a.tsv", joined([("a", "b"), ('"Great"', "good")]), "line 3: a cell is in quotes that it does not need"),
        ("a.csv", 'prompt,completion\n"say \\"hi\\" now",a\n', "line 2: .* with those inside doubled"),
        ("a.csv", "prompt,completion,notes\nHello, world,answer,\n", "line 2: 4 cells under 3 columns"),
        ("a.tsv", "prompt\tcompletion\tid\nq\tfirst line\nsecond line\t7\n", "line 2: 2 cells under 3 columns"),
        ("a.csv", "text\nDear Sir,\n", "line 2: 2 cells under 1 columns"),
        ("a.csv", "prompt,completion\nq,a\ncompletion,prompt\nb,r\n", "line 3: this row looks like another header"),
        ("a.csv", "Input,Output\nprompt,completion\nq,a\n", "line 2: this row looks like another header"),
        ("a.csv", "prompt,completion\nList them,#NAME?\n", r"line 2: the completion is #NAME\?"),
        ("a.csv", f"text\n{'a' * 32767}\n", "line 2: the text has 32,767 characters"),
        ("a.txt", "prompt\tcompletion\nq\ta\n", "a.txt: this starts with a table's header"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "text": "c"}', "line 2: the key 'text' is given twice, first as 'b'"),
    ],
    ids=lambda value: value[:40],
)
def test_a_damaged_row_is_named(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path / name, content)


CELLS = st.text('ab ",;\t\n', max_size=6).map("x{}".format)


@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_never_misread(tmp_path_factory, rows, delimiter, quoting):
    path, text = tmp_path_factory.getbasetemp() / "written.csv", io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("prompt", "completion"), *rows])
    try:
        assert read(path, text.getvalue()) == rows
    except DataError as error:
        assert quoting == csv.QUOTE_MINIMAL and "put every cell in quotes" in str(error)


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.tsv", 'text\tlabel\n"Well, yes"\tgood\n', "Well, yes"),
        ("a.tsv", 'text\tlabel\n"two\nlines"\tgood\n', "two\nlines"),
        ("a.csv", 'text,label\n"Well, yes\nand no",good\n', "Well, yes\nand no"),
        ("a.csv", "sep=|\ntext|label\na,b|good\n", "a,b"),
    ],
)
def test_a_spreadsheets_own_quotes_and_separator_line(tmp_path, name, content, text):
    assert read(tmp_path / name, content) == [(text, "good")]


def test_appended_files_and_what_is_left_out_of_them(tmp_path):
    parser, path = RowParser(), tmp_path / "a.csv"
    assert read(path, "\ufeffText,,Label\na,x,1\n\ufefftext,,label\nb,,2\n", parser) == [("a", "1"), ("b", "2")]
    assert parser.unused == {"the unnamed column 2", f"the repeated header at {path}, line 3"}
    assert read(tmp_path / "a.jsonl", '\ufeff{"text": "a", "label": 1}\n' * 2) == [("a", "1")] * 2


def test_a_run_of_an_earlier_release_keeps_its_rows(tmp_path):
    parser = RowParser(lenient=True)
    rows = read(tmp_path / "a.tsv", joined([*MERGING, ('a 5" disk', "#N/A")]), parser)
    assert [label for _, label in rows] == ["bad", "good", "#N/A"]


def sheet_with(*rows):
    sheet = openpyxl.Workbook().active
    for cells in rows:
        sheet.append(cells)
    return sheet


def saved(sheet, folder):
    sheet.parent.save(folder / "a.xlsx")
    return folder / "a.xlsx"


@pytest.mark.parametrize(("cells", "first"), [("C2:C3", "row 3: cell C3"), ("A2:B2", "row 2: cell B2")])
def test_merged_cells_are_refused(tmp_path, cells, first):
    sheet = sheet_with(["prompt", "completion", "system"], ["q", "a", "Be brief."], ["r", "b"])
    sheet.merge_cells(cells)
    with pytest.raises(DataError, match=f"{first} is merged"):
        read(saved(sheet, tmp_path))


@pytest.mark.parametrize(
    ("value", "style"), [(True, "General"), (2.5, "0"), (4111111111111110, "0"), (1e-7, "General")]
)
def test_a_value_that_is_shown_otherwise_is_refused(tmp_path, value, style):
    sheet = sheet_with(["prompt", "completion"], ["q", value])
    sheet["B2"].number_format = style
    with pytest.raises(DataError, match=r"row 2: cell B2 holds .* which is not plain text"):
        read(saved(sheet, tmp_path))


def test_numbers_hidden_rows_and_formatted_empty_cells(tmp_path):
    sheet = sheet_with(["prompt", "completion", "notes"], ["q", 0.7 + 0.1], ["r", 7], ["s", "007"])
    sheet.row_dimensions[3].hidden = True
    sheet["F2"].number_format = "@"
    sheet.merge_cells("C2:C3")
    assert read(saved(sheet, tmp_path)) == [("q", "0.8"), ("r", "7"), ("s", "007")]


def test_a_table_under_a_title_is_not_taken_for_notes(tmp_path):
    sheet = sheet_with(["prompt", "completion"], ["q", "a"])
    more = sheet.parent.create_sheet("more")
    for cells in (["Second batch"], ["prompt", "completion"], ["r", "b"]):
        more.append(cells)
    with pytest.raises(DataError, match="sheet more: there are rows above the header"):
        list(read_records(saved(sheet, tmp_path), "utf-8", RowParser()))


SHEET = "xl/worksheets/sheet1.xml"


def edited(path, changes):
    """changes: for parts of the workbook, the old and the new text."""
    with zipfile.ZipFile(path) as book:
        parts = {name: book.read(name).decode() for name in book.namelist()}
    for name, (old, new) in changes.items():
        assert old in parts.get(name, "")
        parts[name] = parts.get(name, "").replace(old, new)
    with zipfile.ZipFile(path, "w") as book:
        for name, text in parts.items():
            book.writestr(name, text)
    return path


def test_a_formulas_zero_counts_only_if_a_spreadsheet_worked_it_out(tmp_path):
    path = saved(sheet_with(["prompt", "completion"], ["q", 0]), tmp_path)
    with pytest.raises(DataError, match="row 2: cell B2 holds a formula with no stored result"):
        read(edited(path, {SHEET: ("<v>0</v>", "<f>SUM(A1:A9)</f><v>0</v>")}))
    assert read(edited(path, {"xl/workbook.xml": ('fullCalcOnLoad="1"', "")})) == [("q", "0")]


def test_a_text_that_looks_like_an_escape_stays(tmp_path):
    path = saved(sheet_with(["prompt", "completion"], ["q", 0]), tmp_path)
    strings = f'<sst xmlns="{SHEET_MAIN_NS}"><si><t>First_x005F_x0020_Name_x000D_x005F_</t></si></sst>'
    part = f'<Override PartName="/xl/strings.xml" ContentType="{SHARED_STRINGS}"/><Default Extension="xml"'
    changes = {"xl/strings.xml": ("", strings), "[Content_Types].xml": ('<Default Extension="xml"', part)}
    assert read(edited(path, changes | {SHEET: ('t="n"', 't="s"')})) == [("q", "First_x0020_Name\nx005F_")]


def test_a_damaged_archive_is_named(tmp_path):
    edited(saved(sheet_with(["text"], ["a"]), tmp_path), {SHEET: ("</sheetData>", "")})
    zipfile.ZipFile(tmp_path / "empty.xlsx", "w").close()
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"text")[:10] + b"\xff" * 20)
    for name in ("a.xlsx", "empty.xlsx", "a.csv.gz"):
        with pytest.raises(DataError, match=f"{name}: "):
            read(tmp_path / name)

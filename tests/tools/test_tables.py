"""Tables as people make them give the rows of a clean file, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import re
import tracemalloc
from pathlib import Path
from zipfile import ZipFile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.data.corpus.file_source import FileSource
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.messages import UserError

TEXTS = ["the king", 'a "quoted", odd; text\twith\n\nlines', "café 東京", "text"]
ROWS = [[number, text] for number, text in enumerate(TEXTS)]
TOPS = {
    "plain": [["id", "text"]],
    "capitals": [["ID", " Text "]],
    "a title": [["My corpus"], [], ["id", "text"]],
    "a padded title": [["My corpus, 2024", ""], ["", ""], ["id", "text"]],
    "a title that is the key": [["Text"], ["id", "text"]],
    "a title with a comma": [["Exported on May 1", " 2024"], [], ["id", "text"]],
    "comments": [["# Exported", "today"], ["# by me"], ["id", "text"]],
    "punctuation in a name": [["id, or number", "text"]],
}


def delimited(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def workbook(**sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def records(path, **flags):
    return list(FileSource(str(path), CorpusConfig(input=(str(path),), **flags)).records())


@pytest.mark.parametrize("top", TOPS)
@pytest.mark.parametrize("form", ["comma.csv", "semicolon.csv", "unicode.txt", "book.xlsx"])
def test_each_form_of_table_gives_its_rows_under_any_title(tmp_path, top, form):
    rows = TOPS[top] + ROWS
    path = tmp_path / form
    if form == "book.xlsx":
        workbook(data=rows).save(path)
    elif form == "unicode.txt":
        path.write_bytes(delimited(rows, delimiter="\t").encode("utf-16"))
    else:
        path.write_bytes(delimited(rows, delimiter="," if "comma" in form else ";").encode())
    found = records(path)
    assert [row["text"] for _, row in found] == TEXTS
    assert found[0][0] == len(TOPS[top]) + 1


@pytest.mark.parametrize(("name", "encoding"), [("a.csv", "utf-8"), ("a.txt", "utf-16")])
@pytest.mark.parametrize("title", ["", "My corpus\r\n"])
def test_a_table_of_one_column_gives_its_rows(tmp_path, name, encoding, title):
    (tmp_path / name).write_bytes(f"{title}Text\r\none, two\r\nthree\r\n".encode(encoding))
    assert [row["text"] for _, row in records(tmp_path / name)] == ["one, two", "three"]


def test_any_cells_come_back_from_any_dialect(tmp_path):
    cells = st.text("ab é,;|\"'\n#", max_size=6).map("x{}".format)

    @given(st.lists(st.tuples(cells, cells), max_size=4), st.sampled_from(",;|\t"), st.booleans())
    def agree(rows, delimiter, quotes_all):
        quoting = csv.QUOTE_ALL if quotes_all else csv.QUOTE_MINIMAL
        text = delimited([("text", "note"), *rows], delimiter=delimiter, quoting=quoting)
        (tmp_path / "a.csv").write_bytes(text.encode())
        assert [tuple(row.values()) for _, row in records(tmp_path / "a.csv")] == rows

    agree()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", b"id,kind,body\n1,text,hello\n", "no column 'text' in row 1"),
        ("a.csv", b",kind,body\n\n1,text,hello\n", "no column 'text' in row 1"),
        ("a.csv", b"#,kind,body\n1,text,hello\n", "no column 'text' in row 1"),
        ("a.csv", b"word\nhello\ntext\nworld\n", "if row 3 is the header, remove the rows above"),
        ("a.csv", b"```csv\ntext\na\n```\n", "remove the rows above"),
        ("a.csv", b"Title\nid,body\n1,a\n", "keys found: 'id', 'body'"),
        ("a.csv", b"TEXT,Text\na,b\n", "2 columns 'text'"),
        ("a.csv", b"\n" * 30 + b"text\na\n", "no header in its first 20"),
        ("a.txt", b"id,text\n1,a\n", "give --input-format csv or --input-format text"),
        ("a.txt", b"text\na\n", "give --input-format csv or"),
        ("a.txt", "id\tbody\r\n1\ta\r\n".encode("utf-16"), "give --input-format csv or"),
        ("a.txt", "some text".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        ("a.txt", "some text".encode("utf-32"), "UTF-32"),
        ("a.xlsx", b"id,text\n1,a\n", "save it again as a plain .xlsx"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "save it as .xlsx"),
    ],
)
def test_an_ambiguous_or_unreadable_table_is_refused_with_the_cause(tool, name, content, words):
    pytest.importorskip("pyarrow")
    pytest.importorskip("openpyxl")
    Path(name).write_bytes(content)
    assert words in tool.fail(f"--input {name}")


def test_prose_that_mentions_the_key_stays_plain_text(tmp_path):
    prose = 'On text, and more\n\tprint("text")\n\ttext\nname\tvalue\n'
    (tmp_path / "a.txt").write_text(prose)
    assert records(tmp_path / "a.txt") == [(1, {"text": prose})]


def test_a_stray_nul_does_not_make_a_file_binary(tmp_path):
    (tmp_path / "a.txt").write_text("a\0b")
    assert records(tmp_path / "a.txt") == [(1, {"text": "a\0b"})]


def test_the_column_with_the_keys_own_spelling_comes_first(tmp_path):
    (tmp_path / "a.csv").write_text("Text,text\na,b\n")
    assert records(tmp_path / "a.csv") == [(2, {"Text": "a", "text": "b"})]


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (42, "General", "42"),
        (4.0, "General", "4"),
        (0.1 + 0.2, "General", "0.3"),
        (123456789012345, "General", "123456789012345"),
        (True, "General", "TRUE"),
        (7, "000", "007"),
        (2.5, "0.00", "2.50"),
        (0.125, "0.0%", "12.5%"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (0.75, "# ?/?", "3/4"),
        (datetime.date(2024, 2, 1), "yyyy-mm-dd", "2024-02-01"),
        (datetime.date(2024, 2, 1), "dd.mm.yyyy", "01.02.2024"),
        (datetime.date(2024, 2, 1), r"dd\.mm\.yyyy", "01.02.2024"),
        (datetime.date(1924, 2, 1), "mm-dd-yy", "2/1/1924"),
        (datetime.time(13, 5), "h:mm AM/PM", "1:05 PM"),
        (datetime.timedelta(hours=30, minutes=5), "[h]:mm:ss", "30:05:00"),
        ("a_x000D_\nb", "General", "a\nb"),
        (None, "0.00", ""),
    ],
)
def test_a_workbooks_cell_is_the_text_that_it_shows(tmp_path, value, number_format, shown):
    book = workbook(data=[["Prompt", "Completion"], ["what?", value]])
    book["data"]["B2"].number_format = number_format
    book.save(tmp_path / "a.xlsx")
    found = records(tmp_path / "a.xlsx", json_keys=("prompt", "completion"))
    assert found == [(2, {"prompt": "what?", "completion": shown})]


def test_a_workbook_gives_its_one_visible_table(tool):
    Path("corpus").mkdir()
    book = workbook(notes=[["Read me"]], train=[["id", "text"], *ROWS], test=[["text"], ["no"]])
    book.save("corpus/a.xlsx")
    Path("corpus/~$a.xlsx").write_text("Excel's lock on the open file")
    assert "the sheets 'train', 'test'; hide all but one" in tool.fail("--input corpus")
    book["test"].sheet_state = "hidden"
    book.save("corpus/a.xlsx")
    tool.run("--input corpus")
    assert tool.texts() == TEXTS
    assert "keys found: 'id', 'text'" in tool.fail("--input corpus --json-keys body")


@pytest.mark.parametrize("writer", ["new_file", "new_stream"])
def test_an_arrow_file_of_one_batch_is_read_in_parts(tmp_path, writer):
    arrow = pytest.importorskip("pyarrow")
    table = arrow.table({"Text": ["a" * 1000] * 10_000 + ["b" * 5_000_000]})
    with getattr(arrow.ipc, writer)(tmp_path / "a.arrow", table.schema) as file:
        file.write_table(table)
    corpus = CorpusConfig(input=("-",), max_record_mb=1)
    rows = FileSource(str(tmp_path / "a.arrow"), corpus).records()
    assert next(rows) == (1, {"text": "a" * 1000})
    assert peak_bytes_until_refused(rows, "row 10001: the record is longer") < 2 * 10**6


def test_a_huge_line_of_a_table_is_refused_before_it_is_held(tmp_path):
    path = tmp_path / "a.csv.gz"
    path.write_bytes(gzip.compress(b"id,text\n1,a\n2," + b"a" * 30_000_000, 1))
    rows = FileSource(str(path), CorpusConfig(input=("-",), max_record_mb=1)).records()
    assert peak_bytes_until_refused(rows, "line 3: the record is longer") < 5 * 10**6


def peak_bytes_until_refused(rows, words):
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=words):
            for _ in rows:
                pass
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_formula_with_no_saved_result_is_refused_by_its_cell(tmp_path):
    workbook(data=[["text"], ["one"], [], ["= A heading ="]]).save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="cell A4: a formula has no saved result"):
        records(tmp_path / "a.xlsx")


def test_a_formula_gives_its_saved_result(tmp_path):
    workbook(data=[["text"], ["=1+1"], ["two"], ["=2+2"]]).save(tmp_path / "unsaved.xlsx")
    with ZipFile(tmp_path / "unsaved.xlsx") as old, ZipFile(tmp_path / "a.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"</f><v\s*(/>|></v>)", b"</f><v>7</v>", old.read(name)))
    assert [row["text"] for _, row in records(tmp_path / "a.xlsx")] == ["7", "two", "7"]


def test_a_conversations_table_may_not_repeat_a_column(tmp_path):
    (tmp_path / "a.csv").write_text("system,prompt,completion,system,,\nBe brief.,Hi,Hello,,,\n")
    with pytest.raises(UserError, match="2 columns 'system'"):
        records(tmp_path / "a.csv", sft=True, json_keys=("prompt", "completion"))

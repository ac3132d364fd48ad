"""The three sources of answers: a table, the review page's log, and a judge."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scripted_llm import completion, failure

from cbmflow.concepts.labels.judge import ask_judge, mark_in
from cbmflow.concepts.labels.known import ConceptLabels, JudgeGrid, Mark, TableGrid
from cbmflow.concepts.labels.matching import as_grid
from cbmflow.concepts.labels.table import read_label_table
from cbmflow.concepts.llm.questions import Reply
from cbmflow.data.dataset import Dataset, Item
from cbmflow.errors import CbmflowError, UserError
from cbmflow.files import sha256
from cbmflow.params import DataParams, LlmParams
from cbmflow.report.thumbnails import small_copy
from cbmflow.stores import answer_log
from cbmflow.stores.duckdb import Database
from cbmflow.stores.workspace import Workspace


def table_of(folder, text, encoding="utf-8"):
    (folder / "answers.csv").write_text(text, encoding)
    return read_label_table(folder / "answers.csv", ["rose", "daisy"], DataParams())


@pytest.mark.parametrize(
    ("yes", "no", "blank"),
    [
        ("1", "0", ""),
        ("Yes", "no", "?"),
        ("TRUE", "FALSE", "#N/A"),
        ("1.0", "0.0", "NaN"),
        ("1.00E+00", "No.", "-"),
        ("y", "N", " "),
        ("WAHR", "FALSCH", ""),
    ],
)
@pytest.mark.parametrize(("mark", "encoding"), [(",", "utf-8"), (";", "utf-8-sig"), ("\t", "utf-16")])
def test_a_table_reads_the_same_however_it_is_saved(tmp_path, yes, no, blank, mark, encoding):
    rows = [["", "File Name", "red_petals"], ["0", "a.jpg", yes], ["1", "b.jpg", no], ["2", "c.jpg", blank]]
    table = table_of(tmp_path, "\n".join(map(mark.join, rows)), encoding)
    assert (table.paths, table.marks, table.notes) == (["a.jpg", "b.jpg", "c.jpg"], {"red petals": "10-"}, [])


def test_a_workbook_with_a_title_and_real_booleans(tmp_path):
    book = openpyxl.Workbook()
    for row in (["My answers"], ["path", "thorns"], ["a.jpg", True], ["b.jpg", False], ["c.jpg", None]):
        book.active.append(row)
    book.save(tmp_path / "answers.xlsx")
    assert read_label_table(tmp_path / "answers.xlsx", [], DataParams()).marks == {"thorns": "10-"}


def test_categories_become_concepts_but_classes_never_do(tmp_path):
    rows = [
        "a,rose,train,Rose,red,0.3",
        "b,daisy,test,Daisy,White,0.4",
        "c,rose,val,Rose,RED,7",
        "d,rose,val,Rose,,8",
        "e,rose,val,Rose,white,9",
    ]
    table = table_of(tmp_path, "\n".join(["path,label,split,species,colour,width", *rows]))
    assert table.marks == {"colour: red": "101-0", "colour: white": "010-1"}
    assert table.alternatives["colour: red"] == ["colour: white"] and "'width'" in table.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,thorns\na,1", "no column 'path'"),
        ("path,label\na,rose", "has no answer"),
        ("path,thorns\na,1\nb,yse\nc,0", "Row 3 .* 'yse' under 'thorns'"),
        ("path,thorns\na,1\nb,-1\nc,-1", "Row 3 .* '-1'"),
        ("path,thorns,Thorns\na,1,0", "two columns"),
        ("path,concept,answer\na,thorns,1\na,leaves,0", "a row for each answer"),
        ("path,class_id,patient_id,subset\na,0,p,train\nb,1,q,test", "has no answer"),
        ("path,pattern 3\na,1", "how patterns are named"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        table_of(tmp_path, text)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.text(st.sampled_from('10yn,;"\n ?-.ab'), max_size=60))
def test_any_table_is_read_whole_or_refused(tmp_path_factory, text):
    try:
        table = table_of(tmp_path_factory.getbasetemp(), f"path,a,b\n{text}")
    except UserError as error:
        assert "answers.csv" in str(error)
    else:
        assert all(len(marks) == len(table.paths) and set(marks) <= set("10-") for marks in table.marks.values())


def dataset_of(folder, contents):
    for name, content in contents.items():
        (folder / name).write_text(content)
    hashes = {name: sha256(content.encode()) for name, content in contents.items()}
    return Dataset(
        images=[Item(path=n, label="rose", sha256=h, split="train", group=h) for n, h in hashes.items()], skipped=[]
    )


def test_answers_follow_an_images_content(tmp_path):
    def about(text, contents, earlier):
        grid = as_grid(table_of(tmp_path, text), ["a thorn"], dataset_of(tmp_path, contents), None, earlier)
        names = {sha256(content.encode()): content for content in contents.values()}
        return grid, {names[digest]: mark.shows for digest, mark in grid.about("a thorn").items()}

    text = "path,Thorns\na.jpg,1\nb.jpg,0"
    first, found = about(text, {"a.jpg": "A", "b.jpg": "B"}, TableGrid())
    assert found == {"A": True, "B": False}
    assert about(text, {"a.jpg": "B", "b.jpg": "A"}, first) == (first, found)
    assert about("path,Thorns\na.jpg,0\nb.jpg,1", {"a.jpg": "B", "b.jpg": "A"}, first)[1] == found
    assert about(text, {"a.jpg": "A, saved again", "b.jpg": "B"}, first)[1] == {"A, saved again": True, "B": False}
    assert about(text, {"a.jpg": "A", "b.jpg": "A"}, TableGrid())[1] == {"A": None}
    with pytest.raises(UserError, match="No row"):
        about("path,Thorns\nx.jpg,1", {"a.jpg": "A"}, first)


def test_a_lost_images_answer_never_goes_to_a_namesake(tmp_path):
    contents = {f"{kind}/{n}.jpg": f"{kind}{n}" for kind in ("cat", "dog") for n in range(5)}
    for kind in ("cat", "dog"):
        (tmp_path / kind).mkdir()
    table = table_of(tmp_path, "\n".join(["path,fur", *(f"{path},{int('cat' in path)}" for path in contents)]))
    del contents["cat/1.jpg"]
    first = as_grid(table, [], dataset := dataset_of(tmp_path, contents), None, TableGrid())
    assert len(first.images) == 9 and as_grid(table, [], dataset, None, first) == first


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / ".cbmflow").mkdir()
    return Workspace(tmp_path)


def test_the_log_keeps_the_last_word_and_survives_a_torn_line(workspace):
    reader, path = answer_log.Reader(workspace), workspace.root / "answers.jsonl"
    answer_log.append(workspace, "a\nb", {"1": "yes", "2": "no", "3": "unsure"}, {"2": 0.5}, "Ada")
    assert reader.marks() == {"a\nb": {"1": Mark(True), "2": Mark(False, 0.5), "3": Mark(None)}}
    recorded = ConceptLabels().with_review(reader.marks())
    path.write_bytes(path.read_bytes() + b'{"format":1,"concept":"a","ans')
    assert ConceptLabels().with_review(reader.marks()) == recorded
    answer_log.append(workspace, "a\nb", {"1": None}, {}, "Ada")
    path.write_bytes(path.read_bytes().rstrip())  # as an editor may leave it
    answer_log.append(workspace, "a\nb", {"2": "yes"}, {}, "Ada")
    assert recorded.with_review(reader.marks()).review == {"a\nb": {"2": Mark(True), "3": Mark(None)}}
    assert ConceptLabels.model_validate_json(recorded.model_dump_json()) == recorded
    for line, message in (("<<<<<<<", "Line 4 .* damaged"), ('{"format": 2}', "Upgrade")):
        path.write_text("\n".join([*path.read_text().splitlines()[:3], line, ""]))
        with pytest.raises(UserError, match=message):
            reader.marks()


def test_writers_at_once_lose_nothing(workspace):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: answer_log.append(workspace, "c", {str(n): "yes"}, {}, ""), range(40)))
    assert len(answer_log.Reader(workspace).marks()["c"]) == 40


@pytest.mark.parametrize(
    ("text", "mark"),
    [
        ("Yes.", "1"),
        (" **no**", "0"),
        ("Answer: YES", "1"),
        ("<think>no?</think>yes", "1"),
        ("Not sure", "-"),
        ("", "-"),
    ],
)
def test_a_judges_reply_is_read(text, mark):
    assert mark_in(Reply(text)) == mark


def test_a_judge_is_sent_bare_pixels_and_asked_once(workspace, llm_server, caplog, monkeypatch):
    monkeypatch.setattr("cbmflow.logs.log.propagate", True)
    exif = Image.Exif()
    exif[270] = "secret place"
    for name in ("red", "blue"):
        Image.new("RGB", (2000, 1000), name).save(workspace.root / f"{name}.jpg", exif=exif)

    def look(content):
        sent = base64.b64decode(content[0]["image_url"]["url"].partition(",")[2])
        image = Image.open(io.BytesIO(sent))
        assert b"secret" not in sent and image.size == (512, 256)
        return completion("Yes" if (image.getpixel((0, 0))[0] > 99) == ("warm" in content[1]["text"]) else "No")

    def ask(earlier=None):
        def picture(name):
            return small_copy(workspace.root / f"{name}.jpg", 512, 16, "jpeg")

        params = LlmParams(model="eye", concurrency=1, retries=0)
        return ask_judge(
            params, ["warm", "cold"], ["red", "blue"], picture, Database(workspace), earlier or JudgeGrid()
        )

    llm_server.script = lambda content: look(content) if len(llm_server.requests) < 3 else failure(404)
    with pytest.raises(CbmflowError, match=r"Set concepts\.judge"):
        ask()
    assert "Sending 2 training images to eye at 127.0.0.1" in caplog.text and "4 requests" in caplog.text
    llm_server.script = look
    assert (grid := ask()).marks == {"cold": "01", "warm": "10"} and ask() == grid
    assert len(llm_server.requests) == 5 and ".jpg" not in json.dumps(llm_server.requests)
    monkeypatch.delenv("OPENAI_BASE_URL")
    assert ask(grid) == grid
    with pytest.raises(UserError, match="no server is set"):
        ask()

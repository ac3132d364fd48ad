"""Tables of images, concept lists and class names, as people save them."""

import csv
import io

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbmflow.audit import measures
from cbmflow.audit.checks import slices
from cbmflow.concepts.names import check_meaningful, meaningless, words
from cbmflow.concepts.sources.file import read_file
from cbmflow.data.dataset import Dataset, Item
from cbmflow.data.intake import with_classes
from cbmflow.data.names import read_names
from cbmflow.data.readers.registry import list_data, list_incoming
from cbmflow.data.sample import draw_sample
from cbmflow.data.sheets import read_sheet
from cbmflow.errors import UserError
from cbmflow.params import DataParams

LABELS = ["007", "NA", "no", "café, noir"]
HEADER = ["path", "label", "split", "group", "site"]
ROWS = [
    [f"d{k}/é {n}.jpg", label, split, f"p{n}", "north"]
    for k, label in enumerate(LABELS)
    for n, split in enumerate(["train", "train", "val", "test"])
]


def as_csv(rows=(HEADER, *ROWS), **options):
    out = io.StringIO()
    csv.writer(out, **({"lineterminator": "\n"} | options)).writerows(rows)
    return out.getvalue()


CLEAN = as_csv()


@pytest.fixture
def listed(tmp_path):
    for path, *_ in ROWS:
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).touch()

    def listed(content, names=None, **settings):
        file = tmp_path / ("list.CSV" if isinstance(content, str | bytes) else "list.xlsx")
        if isinstance(content, openpyxl.Workbook):
            content.save(file)
        else:
            file.write_bytes(content.encode() if isinstance(content, str) else content)
        return list_data(file, DataParams(**settings), names)

    return listed


def is_clean(listing):
    (site,) = (values for name, values in listing.columns.items() if name.lower() == "site")
    assert all(found.file.is_file() for found in listing.files)
    return [[f.path, f.label, f.split, f.cohort, site[f.path]] for f in listing.files] == ROWS


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + as_csv(lineterminator="\r\n"),
        as_csv(lineterminator="\r", quoting=csv.QUOTE_ALL),
        "sep=;\n" + as_csv(delimiter=";"),
        as_csv(delimiter="\t"),
        "Images, by label; 2026,,,,\nPhoto\n\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
        as_csv([[f" {cell}\xa0" for cell in row] for row in (HEADER, *ROWS)]),
        CLEAN.replace('"café, noir"', ' "café, noir" '),
        CLEAN.replace("path,label,split,group,site", "File Name,CLASS,Subset,Group ID,Site"),
        CLEAN.replace("val", "Validation").replace("test", "Test").replace("p1", "P1"),
        CLEAN.replace("\nd", "\n.\\D").replace("/", "\\").replace(".jpg", ".JPG"),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace(".jpg", ""),
        CLEAN.replace("café", "Café", 1).replace(",007,", ',"=""007""",'),
        CLEAN.replace(",train,", ",,"),
        as_csv([["", *HEADER[::-1], ""], *([n, *row[::-1]] for n, row in enumerate(ROWS[::-1]))]),
        CLEAN + CLEAN + "Total,16\n",
    ],
    ids=range(17),
)
def test_a_table_reads_like_the_clean_one(listed, text):
    assert is_clean(listed(text))


def test_a_workbook_is_read_as_excel_shows_it(listed):
    book = openpyxl.Workbook()
    book.active.append(["About these images"])
    sheet = book.create_sheet("Images")
    for row in (["Our images"], [], HEADER, *ROWS):
        sheet.append([None, *row])
    sheet.merge_cells("B1:F1")
    sheet["C4"], sheet["C4"].number_format, sheet["XFD1048576"].number_format = 7, "000", "0"
    sheet.merge_cells("C4:C7")
    assert is_clean(listed(book))
    sheet["D4"] = '=IF(TRUE, "train", "test")'
    with pytest.raises(UserError, match=r"D4 .* never worked out"):
        listed(book)
    sheet["D4"] = "train"
    book.copy_worksheet(book["Sheet"]).append(HEADER)
    with pytest.raises(UserError, match="could both be meant"):
        listed(book)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.encode("cp1252"), "Save it as UTF-8"),
        (CLEAN.encode("utf-16-le"), "Save it as UTF-8"),
        (as_csv(ROWS), "no header"),
        ("", "It is empty"),
        (CLEAN.replace("label", "species"), r"among path, species.*data\.label"),
        (CLEAN.replace("site", "label"), "could both hold the label"),
        (CLEAN.replace('"', ""), "Row 14 .* more cells"),
        (CLEAN + '"d0/é 0.jpg,007\n', "Row 18 .* unclosed quote"),
        (CLEAN.replace("val", "extra"), "Row 4 .* split 'extra'"),
        (CLEAN.replace("split", "set").replace("train", "trian", 1), "Row 2 .* split 'trian'"),
        (CLEAN.replace("split", "is_valid").replace("train", "0").replace("test", "1"), "looks like a split"),
        (CLEAN.replace(",NA,", ",,"), "4 of 16 rows .* no label"),
        (CLEAN.replace("train", "", 1), "Row 2 .* no split"),
        (CLEAN.replace("p3", "p0"), r"'p0' is in train \(row 2\) and in test \(row 5\)"),
        (CLEAN.replace(",no,", ",No,", 1), r"'No' \(row 10\) differs from 'no' only in case"),
        (
            CLEAN.replace("\nd", "\nC:\\Photos\\d").replace("é ", "x"),
            "16 of 16 paths lead to no file.*Write them from that folder",
        ),
        (CLEAN + "d9/1.jpg,new\nd9/2.jpg,new\n", "all paths of 'new'"),
    ],
    ids=range(17),
)
def test_what_cannot_be_read_is_named(listed, text, message):
    with pytest.raises(UserError, match=message):
        listed(text)


def test_columns_can_be_chosen_and_rows_are_accounted_for(listed, tmp_path):
    renamed = CLEAN.replace("path,label,split,group", "scan,path,split,patient").replace("\nd", "\n../d")
    listing = listed(renamed, image="Scan", label="path", group="patient", folder="d0")
    assert (listing.classes, listing.grouped_by, listing.files[0].cohort) == (sorted(LABELS), "patient", "p0")
    with pytest.raises(UserError, match="no column 'camera'"):
        listed(CLEAN, group="camera")
    listing = listed(CLEAN.replace(",007,", ",#N/A,", 1) + "gone.jpg,no\n/dev/zero,no\n")
    assert listing.missing == 2 and listing.stray["d0/é 0.jpg"] == "no label" and "row 18" in listing.stray["gone.jpg"]
    assert list_data(tmp_path, DataParams(classes_from="folders")).classes == ["d0", "d1", "d2", "d3"]
    assert list_data(tmp_path).classes == sorted(LABELS)
    with pytest.raises(UserError, match="no CSV"):
        list_data(tmp_path, DataParams(group="group", image="nothing"))


def test_new_images_may_be_a_table_without_labels(listed, tmp_path):
    listed(CLEAN)
    listing = list_incoming(tmp_path / "list.CSV", DataParams(group="patient"))
    files, unknown = with_classes(listing, ["bond", "NA"], {"007": "bond"})
    assert {found.label for found in files} == {"bond", "NA", ""} and unknown == {"no": 4, "café, noir": 4}
    (tmp_path / "list.CSV").write_text(as_csv([[row[0]] for row in (HEADER, *ROWS)]))
    assert [found.label for found in list_incoming(tmp_path / "list.CSV", DataParams()).files] == [""] * 16


CELLS = st.text(st.characters(categories="LNPS") | st.sampled_from(' ,;\t"'), min_size=1).map(str.strip).filter(bool)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.lists(CELLS, min_size=2, max_size=2), max_size=4), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_text(as_csv([["path", "label"], *rows], delimiter=delimiter))
    assert [cells for _, cells in read_sheet(path, lambda cells: "path" in cells, 2**20).rows] == rows


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "\ufeffa stem \r\n\r\n# note\r\nsmall, round  cafe\u0301s\r\na stem"),
        ("list.txt", "Our concepts, 2026\n=====\n\nroses:\n- a stem\n2. small, round cafés"),
        ("list.txt", 'Concept;;\na stem;;\n;;\n"small, round cafés"\t'),
        ("list.txt", "Flower features\n\nconcept\nDaisy:\n\u2022\ta stem\nRose:\n1.\tsmall, round cafés"),
        ("list.csv", ',concept\n,# note\n0,- a stem\n1,"small, round cafés"\n'),
        ("list.csv", 'a stem,,\n"small, round cafés",,\n'),
        ("list.csv", "Ours\n\nClass;Concept\nrose;a stem\nrose;small, round cafés\n"),
    ],
)
def test_a_concept_list_reads_like_the_clean_one(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert [concept.concept for concept in read_file(tmp_path / name)] == ["a stem", "small, round cafés"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("list.txt", "a stem".encode("utf-16-le"), "Save it as UTF-8"),
        ("list.txt", b"a stem\nthorns;petals", "Line 2"),
        ("list.txt", b"concept,class\nthorns,rose", "Line 1"),
        ("list.csv", b"a stem,rose", "several cells"),
        ("list.csv", b"Concepts,,\ndaisy,rose,tulip", "several cells"),
        ("list.xlsx", b"a stem", "no workbook"),
    ],
)
def test_an_unclear_concept_list_is_refused(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=message):
        read_file(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.csv", "0,tench\n1,great white shark\n"),
        ("names.csv", "Species\nName;ID;Seen\ntench;0;4\ngreat white shark;1;2\n"),
        ("names.txt", "0 tench\n1\tgreat white shark\n"),
        ("names.csv", "id,label,name\n1,0,tench\n2,1,great white shark\n"),
        ("names.txt", "{0: 'tench',\n 1 - \"great white shark\"}"),
        ("names.json", '["tench", "great white shark"]'),
        ("names.json", '{"0": "tench", "1": "great white shark"}'),
    ],
)
def test_names_for_classes(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_names(tmp_path / name) == {"0": "tench", "1": "great white shark"}


def test_names_that_mean_nothing(listed):
    codes = ["0", "007", "n01440764", "class_3", "Class A", "c1", "3f2a9c1b", "-"]
    assert (
        meaningless([*codes, "ox", "NA", "猫", "7up", "classroom", "idol", "n02085620-Chihuahua", "deadbeef"]) == codes
    )
    assert (words("n02085620-Chihuahua"), words("01. sea_lion")) == ("Chihuahua", "sea lion")
    check_meaningful(["F-16", "glider"], vouched=["F-16"])
    assert listed(CLEAN, {"007": "bond", "7": "seven"}).classes == ["NA", "bond", "café, noir", "no"]
    with pytest.raises(UserError, match="both 'no'"):
        listed(CLEAN, {"007": "no"})


def test_accuracy_by_column():
    paths, right = [str(n) for n in range(120)], np.arange(120) % 8 > 0
    right[:20] = False
    items = [Item(path=path, label="a", sha256=path, split="test", group=path) for path in paths]
    columns = {
        "site": {path: "ward" if n < 30 else ("Lab", "lab")[n % 2] for n, path in enumerate(paths)},
        "age": {path: f"{n + 1},5" for n, path in enumerate(paths)},
        "id": {path: f"x{path}" for path in paths},
    }
    site, age, unique = found = slices.by_column(Dataset(images=[], skipped=[], columns=columns), items, right)
    assert [(s.value, s.accuracy.right, s.accuracy.images) for s in site.slices] == [("ward", 9, 30), ("Lab", 79, 90)]
    assert [s.value for s in age.slices] == ["1,5 to 30,5", "31,5 to 60,5", "61,5 to 90,5", "91,5 to 120,5"]
    assert not unique.slices
    cameras = Dataset(images=[], skipped=[], columns={"camera": {path: str(int(path) % 16) for path in paths}})
    assert [s.value for s in slices.by_column(cameras, items, right)[0].slices[:2]] == ["0", "8"]
    assert ["'ward'" in finding.message for finding in slices.findings(found, measures.accuracy(right))] == [
        True,
        False,
    ]


def test_a_column_of_groups_may_be_blank_throughout(tmp_path):
    draw_sample(tmp_path, per_class=3)
    rows = [f"{path.relative_to(tmp_path)},{path.parent.name}," for path in tmp_path.glob("*/*.jpg")]
    (tmp_path / "table.csv").write_text("\n".join(["path,label,patient", *rows]))
    assert len(list_data(tmp_path / "table.csv", DataParams(group="patient")).files) == 15

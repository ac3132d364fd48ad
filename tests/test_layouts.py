"""Data sets as they are published: which folders are classes, and which tables decide."""

import re

import pytest
from conftest import contents, zipped
from drawn import draw, inspected, mask, photo, refused, rows, summary

from cbmflow.data.intake import with_classes
from cbmflow.data.readers.registry import list_incoming
from cbmflow.data.readers.table_paths import find_images
from cbmflow.params import DataParams

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

FOUR, TWO = "{moss,fern}/{1..4}.png", "{moss,fern}/{5..6}.png"
PLAIN, SPLIT = "fern 4, moss 4", "fern 6, moss 6; train 8, test 4"
THREE_SPLITS = "fern 8, moss 8; train 8, val 4, test 4"
EIGHT, MORE = range(1, 9), range(9, 13)
NOT_UTF_8 = "file,auteur\ncouverture.png,Ren\xe9\n".encode("cp1252")
LABELS = rows("path,label", "images/{n}.png,{label}", EIGHT)


def of_its_name(name):
    """The same picture wherever it lies."""
    return photo("/".join(name.split("/")[-2:]))


def in_grey(name):
    return of_its_name(name).convert("L")


def in_folders(header, line, numbers=range(1, 5)):
    return rows(header, line, numbers, ["moss"]) + rows("", line, numbers, ["fern"])


def json_lines(numbers, line='{"file_name": "{n}.png", "label": "{label}"}'):
    return rows("", line, numbers)


FOLDERS = {
    "doubled splits with a prefix": (
        [f"seg_train/seg_train/{FOUR}", f"seg_test/seg_test/{TWO}", "seg_pred/seg_pred/{1..4}.png"],
        f"{SPLIT}; 4 left out",
    ),
    "splits with a suffix": ([f"training_set/{FOUR}", f"test_set/{TWO}"], SPLIT),
    "splits as one word": ([f"TrainImages/{FOUR}", f"testset/{TWO}"], SPLIT),
    "splits named unlike each other": ([f"Leaves Training/{FOUR}", f"Final Test/{TWO}"], SPLIT),
    "doubled splits": ([f"train/train/{FOUR}", f"test/test/{TWO}"], SPLIT),
    "one split doubled": ([f"train/images/{FOUR}", f"test/{TWO}"], SPLIT),
    "dev and eval": ([f"train/{FOUR}", f"{{dev,eval}}/{TWO}"], THREE_SPLITS),
    "eval and test": ([f"train/{FOUR}", f"{{eval,test}}/{TWO}"], THREE_SPLITS),
    "Food-11": ([f"training/{FOUR}", f"{{validation,evaluation}}/{TWO}"], THREE_SPLITS),
    "splits in each class": (["{moss,fern}/train/{1..4}.png", "{moss,fern}/test/{5..6}.png"], SPLIT),
    "images to predict": ([f"train/{FOUR}", f"test/{TWO}", "single_prediction/{1..3}.png"], f"{SPLIT}; 3 left out"),
    "a doubled test split without labels": ([f"train/{FOUR}", "test/test/{1..3}.png"], f"{PLAIN}; train 8; 3 left out"),
    "a class that test lacks": (
        [f"train/{FOUR}", "test/moss/5.png"],
        "fern 4, moss 5; train 8, test 1",
    ),
    "wrappers": ([f"archive/Leaves v2/{FOUR}", {"archive/README.md": "Leaves"}], PLAIN),
    "a wrapper around splits": ([f"leaves/train/{FOUR}", f"leaves/test/{TWO}"], SPLIT),
    "doubled classes": (["moss/moss/{1..4}.png", "fern/fern/{1..4}.png"], PLAIN),
    "parts": ([f"part_1/{FOUR}", f"part_2/{TWO}"], "fern 6, moss 6"),
    "parts with other classes": (["images_01/{moss,fern}/{1..4}.png", "images_02/reed/{1..3}.png"], f"{PLAIN}, reed 3"),
    "parts of a split": ([f"train/batch{{1,2}}/{TWO}", f"test/{TWO}"], SPLIT),
    "a nested copy": ([{f"{{.,leaves}}/{FOUR}": of_its_name}], f"{PLAIN}; 8 left out"),
    "a nested copy of splits": (
        [{f"{{.,chest}}/train/{FOUR}": of_its_name, f"{{.,chest}}/test/{TWO}": of_its_name}],
        f"{SPLIT}; 12 left out",
    ),
    "metadata beside the images": ([f"images/{FOUR}", {"meta/classes.txt": "moss\nfern", "parts/a.txt": "1 1"}], PLAIN),
    "metadata beside the classes": ([FOUR, {"docs/{a,b,c}.json": "{}"}], PLAIN),
    "metadata in the classes": ([FOUR, {"{moss,fern}/boxes/{1..4}.xml": "<a/>"}], f"{PLAIN}; 8 left out"),
    "Stanford Dogs": ([f"images/Images/{FOUR}", {"annotations/Annotation/{moss,fern}/{1..4}": "<annotation/>"}], PLAIN),
    "a teaser": ([f"images/{FOUR}", "docs/teaser.png"], f"{PLAIN}; 1 left out"),
    "unlabelled": ([FOUR, "{no_label,Unlabeled Images}/{1..4}.png"], f"{PLAIN}; 8 left out"),
    "unlabelled beside train": ([f"train/{FOUR}", "unlabeled/{1..3}.png"], f"{PLAIN}; train 8; 3 left out"),
    "labelled and unlabelled": ([f"labeled/{FOUR}", "unlabeled/{1..3}.png"], f"{PLAIN}; 3 left out"),
    "an unrelated table": (
        [f"photos/{FOUR}", {"credits.csv": NOT_UTF_8, "a.csv": NOT_UTF_8, "a.xlsx": "x", "b.jsonl": "{"}],
        PLAIN,
    ),
    # Masks
    "masks in each class": (["{moss,fern}/images/{1..4}.png", {"{moss,fern}/masks/{1..4}.png": mask}], None),
    "masks below the photos": ([FOUR, {"{moss,fern}/GT/{1..4}.png": mask}], None),
    "masks with a suffix": ([FOUR, {"{moss,fern}/{1..4}_mask.png": mask}], None),
    "BUSI": (["{moss,fern}/scan ({1..4}).png", {"{moss,fern}/scan ({1..4})_mask_1.png": mask}], None),
    "masks as JPEG": ([FOUR, {"{moss,fern}/{1..4}_Segmentation.jpg": mask}], None),
    "masks with a prefix": (["{moss,fern}/img_{1..4}.jpg", {"{moss,fern}/mask_{1..4}.png": mask}], None),
    "masks by another word": ([FOUR, {"{moss,fern}/{1..4}_lesion.bmp": mask}], None),
    "masks in a folder by another word": ([FOUR, {"{moss,fern}/outlines/{1..4}.png": mask}], None),
    "masks by their extension": (["{moss,fern}/{1..4}.jpg", {FOUR: lambda name: mask(name).convert("P")}], None),
    "masks in a tree of their own": ([f"images/{FOUR}", {f"segmentations/{FOUR}": mask}], None),
    "masks beside the classes": (["moss/{1..4}.jpg", "fern/{5..8}.jpg", {"masks/{1..8}.png": mask}], None),
    "masks with names of their own": (["{moss,fern}/img/a{1..4}.png", {"{moss,fern}/mask/b{1..4}.png": mask}], None),
    # Classes that only sound like something else
    "masks as a class": (["{hats,masks}/{1..3}.png"], "hats 3, masks 3"),
    "faces with masks": (["{face,face_mask,no_mask}/{1..3}.png"], "face 3, face_mask 3, no_mask 3"),
    "silhouettes": ([{"{labels,masks,stamps}/{1..3}.png": mask}], "labels 3, masks 3, stamps 3"),
    "photos named after masks": ([FOUR, "{moss,fern}/1_mask.png"], "fern 5, moss 5"),
    "photos in two formats": ([{"{moss,fern}/{1..3}.{jpg,png}": lambda name: photo(name[:-4])}], "fern 6, moss 6"),
    "dev as a class": (["{dev,ops}/{2023,2024}/{1..2}.png"], "dev 4, ops 4"),
    "a test tube and a toy train": (["{test tube,toy train}/{1..3}.png"], "test tube 3, toy train 3"),
    "those with folders": (["{beaker,test tube,toy train}/{new,old}/{1..2}.png"], "beaker 4, test tube 4, toy train 4"),
    "dev beside train": (["{bus,dev,train}/{1..3}.png"], "bus 3, dev 3, train 3"),
    "valid and invalid": (["{invalid,valid}/{1..3}.png"], "invalid 3, valid 3"),
    "unknown": (["{moss,unknown}/{1..3}.png"], "moss 3, unknown 3"),
    "minus one and one": (["{-1,1}/{1..3}.png"], "-1 3, 1 3"),
    "numbered classes and batches": (["{0,1,2,3}/{0,1,2}/1.png"], "0 3, 1 3, 2 3, 3 3"),
    "numbered grades": (["grade_{1,2}/{1..3}.png"], "grade_1 3, grade_2 3"),
    "kinds in each class": (["{moss,fern}/{indoor,outdoor}/{1..2}.png"], PLAIN),
    "colour and grey as classes": (["{colour,grey}/{1..3}.png"], "colour 3, grey 3"),
    "files without extensions": (["{moss,fern}/{1..4}"], PLAIN),
}

TABLES = {
    "a competition": (
        [
            "train_images/{1..8}.png",
            "test_images/{1..4}.png",
            {
                "train.csv": rows("image_id,label", "{n}.png,{label}", EIGHT),
                "test.csv": rows("image_id", "{n}", [1, 2]),
            },
            {"sample_submission.csv": rows("image_id,label", "{n}.png,{label}", range(1, 5))},
        ],
        f"{PLAIN}; 4 left out",
    ),
    "ids in parts": (["p_1/a{1..4}.jpg", "p_2/a{5..8}.jpg", {"t.csv": rows("id,class", "a{n},{label}", EIGHT)}], PLAIN),
    "ids in copied folders": (
        [
            {
                "{Part,part_copy}/{1..8}.png": lambda name: photo(name[-5:]),
                "t.csv": rows("id,label", "{n},{label}", EIGHT),
            }
        ],
        f"{PLAIN}; 8 left out",
    ),
    "file names that each class repeats": (
        [FOUR, {"t.csv": in_folders("file,label,group", "{n}.png,{label},{n}")}],
        PLAIN,
    ),
    "paths of another machine": (
        ["upload/1/{1..8}.png", {"t.csv": rows("image,label", "C:\\old\\pics\\{n}.png,{label}", EIGHT)}],
        PLAIN,
    ),
    "a table in a folder of its own": (["images/{1..8}.png", {"annotations/labels.csv": LABELS}], PLAIN),
    "a table and masks": (
        ["images/{1..8}.png", {"masks/{1..8}.png": mask, "t.csv": rows("file,label", "{n}.png,{label}", EIGHT)}],
        f"{PLAIN}; 8 left out",
    ),
    "a table and class names": (
        ["images/{0..8}.png", {"t.csv": LABELS, "classes.txt": "0 a\n1 b"}],
        f"{PLAIN}; 1 left out",
    ),
    "a table in two formats": (["images/{1..8}.png", {"t.csv": LABELS, "t.tsv": LABELS.replace(",", "\t")}], PLAIN),
    "a table for each split": (
        [
            "images/{1..12}.png",
            {"train.csv": LABELS, "test.csv": rows("path,label", "images/{n}.png,{label}", MORE)},
            {"all.csv": rows("path,label", "images/{n}.png,{label}", range(1, 13))},
        ],
        SPLIT,
    ),
    "ids that each split repeats": (
        [
            "train/{1..8}.png",
            "test/{1..4}.png",
            {"trainLabels.csv": rows("id,label", "{n},{label}", EIGHT)},
            {"testLabels.csv": rows("id,label", "{n},{label}", range(1, 5))},
        ],
        SPLIT,
    ),
    "lists for each split": (
        [
            "data/images/a{1..16}.jpg",
            {
                f"data/{name}.txt": rows("", "a{n} {label}", numbers)
                for name, numbers in [("train", EIGHT), ("val", MORE)]
            },
            {"data/trainval.txt": rows("", "a{n} {label}", range(1, 13))},
            {"data/test.txt": rows("", "a{n} {label}", range(13, 17))},
        ],
        THREE_SPLITS,
    ),
    "lists of splits beside the labels": (
        [
            "images/{1..12}.png",
            {"labels.csv": rows("path,label", "images/{n}.png,{label}", range(1, 13))},
            {"splits/test.txt": rows("", "{n}.png", MORE)},
        ],
        SPLIT,
    ),
    "imagefolder": (
        [
            "train/{1..8}.png",
            "test/{9..12}.png",
            {"train/metadata.jsonl": json_lines(EIGHT), "test/metadata.jsonl": json_lines(MORE)},
        ],
        SPLIT,
    ),
    "imagefolder with one table": (
        [
            "data/train/{1..8}.png",
            "data/test/{9..12}.png",
            {
                "data/metadata.csv": rows("file_name,label", "train/{n}.png,{label}", EIGHT)
                + rows("", "test/{n}.png,{label}", MORE)
            },
        ],
        SPLIT,
    ),
    "imagefolder with captions": (
        [f"train/{FOUR}", {"train/metadata.csv": in_folders("file_name,text", "{label}/{n}.png,plant {n} of {label}")}],
        f"{PLAIN}; train 8",
    ),
    "imagefolder with lists of one label": (
        ["{1..8}.png", {"metadata.jsonl": json_lines(EIGHT, '{"file_name": "{n}.png", "labels": ["{label}"]}')}],
        PLAIN,
    ),
    "Roboflow": (
        [
            "train/{1..8}.png",
            "test/{9..12}.png",
            {
                f"{split}/_classes.csv": rows(
                    "filename, moss, fern, Unlabeled", "{n}.png, {label}, 0", numbers, ["1, 0", "0, 1"]
                )
                for split, numbers in (("train", EIGHT), ("test", MORE))
            },
        ],
        SPLIT,
    ),
    "Food-101": (
        [
            f"images/{FOUR}",
            f"images/{TWO}",
            {"meta/train.txt": in_folders("", "{label}/{n}"), "meta/test.txt": in_folders("", "{label}/{n}", [5, 6])},
            {"meta/classes.txt": "moss\nfern"},
        ],
        SPLIT,
    ),
    "CUB": (
        [
            "images/moss/{1..6}.png",
            "images/fern/{7..12}.png",
            {"images.txt": rows("", "{n} moss/{n}.png", range(1, 7)) + rows("", "{n} fern/{n}.png", range(7, 13))},
            {"train_test_split.txt": rows("", "{n} {label}", range(1, 13), "011")},
            {"image_class_labels.txt": rows("", "{n} {label}", range(1, 13), "12"), "classes.txt": "1 moss\n2 fern"},
        ],
        SPLIT,
    ),
    "Tiny ImageNet": (
        [
            "train/{moss,fern}/images/t{1..4}.JPEG",
            "val/images/val_{1..4}.JPEG",
            "test/images/test_{1..3}.JPEG",
            {"val/val_annotations.txt": rows("", "val_{n}.JPEG\t{label}\t0\t3\t9\t12", range(1, 5))},
            {"train/{moss,fern}/boxes.txt": rows("", "t{n}.JPEG\t0\t3\t9\t12", range(1, 5)), "wnids.txt": "moss\nfern"},
        ],
        "fern 6, moss 6; train 8, val 4; 5 left out",
    ),
    "GTSRB": (
        [
            "Train/{0,1}/{1..4}.png",
            "Test/{9..12}.png",
            "Meta/{0,1}.png",
            {
                "Train.csv": rows("ClassId,Path", "0,Train/0/{n}.png", range(1, 5))
                + rows("", "1,Train/1/{n}.png", range(1, 5)),
                "Test.csv": rows("ClassId,Path", "{label},Test/{n}.png", MORE, "01"),
                "Meta.csv": "Path,ClassId\nMeta/0.png,0\nMeta/1.png,1",
            },
        ],
        "0 6, 1 6; train 8, test 4; 2 left out",
    ),
    "numbers for the class folders": (
        [
            f"images/{FOUR}",
            f"images/{TWO}",
            {
                f"{split}.txt": rows("", "moss/{n}.png 0", numbers) + rows("", "fern/{n}.png 1", numbers)
                for split, numbers in (("train", range(1, 5)), ("test", [5, 6]))
            },
        ],
        SPLIT,
    ),
    "a table against the folders": (
        ["leeds/{1..4}.png", "porto/{5..8}.png", {"t.csv": rows("file,label", "{n}.png,{label}", EIGHT)}],
        PLAIN,
    ),
    "a table that lacks new photos": (
        [FOUR, {"t.csv": in_folders("path,label", "{label}/{n}.png,{label}", [1, 2, 3])}],
        PLAIN,
    ),
    "a few corrections": (
        [FOUR, {"doubts.csv": "path,label\nmoss/1.png,fern\nmoss/2.png,fern\nfern/1.png,moss"}],
        PLAIN,
    ),
    "predictions": ([FOUR, {"out.csv": in_folders("path,label,probability", "{label}/{n}.png,k{n},0.9")}], PLAIN),
    "answers about concepts": (
        [FOUR, {"t.csv": rows("path,wet,dry", "moss/{n}.png,1,0", range(1, 5)) + "fern/1.png,0,1\nfern/2.png,1,0"}],
        PLAIN,
    ),
    "a licence": ([FOUR, {"LICENSE.txt": in_folders("CC-BY", "{label}/{n}.png by person {n}")}], PLAIN),
    "boxes": ([FOUR, {"boxes.txt": in_folders("", "{label}/{n}.png {n} 3 4 5")}], PLAIN),
    "counts of numbered classes": (
        ["{0,1}/{0..3}.png", {"a.csv": "class,count\n0,4\n1,4", "b.csv": "id,label\n0,a\n1,b"}],
        "0 4, 1 4",
    ),
    "credits": ([FOUR, {"credits.csv": in_folders("file,author", "{label}/{n}.png,person {n}")}], PLAIN),
}

UNCLEAR = {
    "classes in file names": (
        ["train/{moss,fern}.{1..4}.png", "test1/{1..4}.png"],
        "splits .* in the file names",
        f"{PLAIN}; train 8; 4 left out",
    ),
    "Oxford Pets": (
        ["images/{Moss,tree_fern}_{1..4}.jpg", {"annotations/trimaps/{Moss,tree_fern}_{1..4}.png": mask}],
        "in the file names",
        "Moss 4, tree_fern 4; 8 left out",
    ),
    "PlantVillage": ([f"{{segmented,grayscale,color}}/{FOUR}"], "same folders(?s:.*)data.*color\n", PLAIN),
    "renditions by other names": ([{f"day/{FOUR}": of_its_name, f"dusk/{FOUR}": in_grey}], "same folders", PLAIN),
    "renditions of splits": ([f"{{224,512}}/train/{FOUR}", f"{{224,512}}/test/{TWO}"], "same folders", SPLIT),
    "renditions in splits": (
        [f"train/{{raw,resized}}/{FOUR}", f"test/{{raw,resized}}/{TWO}"],
        "same folders",
        f"{SPLIT}; 12 left out",
    ),
    "a split by an unknown name": ([f"train/{FOUR}", f"extra/{TWO}"], "mixes split folders", SPLIT),
    "train by an unknown name": ([f"learn/{FOUR}", f"eval/{TWO}"], "mixes split folders", SPLIT),
    "numbered parts": ([f"00/{FOUR}", f"01/{TWO}"], "same folders", "fern 6, moss 6"),
    "thumbnails": (
        ["moss/{1..4}.png", "fern/{5..8}.png", "thumbs/{1..8}.png"],
        "a copy of them",
        f"{PLAIN}; 8 left out",
    ),
    "augmented copies": (
        [f"{{train,train_augmented}}/{FOUR}", f"{{val,test}}/{TWO}"],
        "mixes split folders",
        f"{THREE_SPLITS}; 8 left out",
    ),
    "train as a class with folders": (["train/{steam,diesel}/{1..2}.png", "bus/{1..3}.png"], "mixes", "bus 3, train 4"),
    "other photos inside": ([FOUR, f"new/{TWO}"], "not the same files", f"{PLAIN}; 4 left out"),
    "samples beside the images": ([f"images/{FOUR}", "samples/{1..5}.png"], "whole data set", PLAIN),
    "parts without classes": (["part_{1,2}/{1..3}.png"], "parts of the data", "part_1 3, part_2 3"),
    "a class that val lacks": ([f"train/{FOUR}", "valid/moss/5.png"], "no image of 'fern'", "fern 4, moss 5; train 9"),
    "HAM10000": (
        [
            "pics_part_1/a{1..4}.jpg",
            "pics_part_2/a{5..8}.jpg",
            {
                "metadata.csv": rows(
                    "plant,image_id,site,dx", "g{n},a{n},{label}", EIGHT, ["x,moss", "y,fern", "y,moss", "x,fern"]
                )
            },
        ],
        "no column 'label'",
        PLAIN,
    ),
    "columns by other names": (
        ["train/a{1..8}.png", {"t.csv": rows("code,kind", "a{n},{label}", EIGHT)}],
        "among code",
        PLAIN,
    ),
    "Waterbirds": (
        [
            "a/{1..6}.png",
            "b/{7..12}.png",
            {
                "metadata.csv": "img_id,img_filename,y,split\n"
                + "".join(f"{n},{'ab'[n > 6]}/{n}.png,{n % 2},{max(0, (n - 7) // 2)}\n" for n in range(1, 13))
            },
        ],
        "'y' holds the classes .* 0 is train, 1 is val, 2 is test",
        "0 6, 1 6; train 8, val 2, test 2",
    ),
    "a table that fits two folders, which could pass for classes": (
        ["{north,south}/{1..8}.png", {"labels.csv": rows("file,label", "{n}.png,{label}", EIGHT)}],
        "could be",
        f"{PLAIN}; 8 left out",
    ),
    "renditions below a table": (
        ["{large,small}/{1..8}.png", {"t.csv": rows("file,label", "{n}.png,{label}", EIGHT)}],
        "could be",
        f"{PLAIN}; 8 left out",
    ),
    "two tables that disagree": (
        ["images/{1..8}.png", {"a.csv": LABELS, "b.csv": LABELS.replace("moss", "reed")}],
        "different labels",
        PLAIN,
    ),
}


def both_ways(tmp_path, parts):
    """The folder, and an archive of it."""
    draw(tmp_path / "data", *parts)
    (tmp_path / "data.zip").write_bytes(zipped(contents(tmp_path / "data")))
    return "data", "data.zip"


@pytest.mark.parametrize("name", FOLDERS | TABLES)
def test_a_layout_is_read_rightly(name, tmp_path):
    parts, expected = (FOLDERS | TABLES)[name]
    for data in both_ways(tmp_path, parts):
        found = inspected(data)
        assert summary(found) == (expected or f"{PLAIN}; 8 left out")
        if not expected:
            assert {file["reason"] for file in found["skipped"]} == {"a mask of another image"}


@pytest.mark.parametrize("name", UNCLEAR)
def test_an_unclear_layout_is_refused_with_commands_that_work(name, tmp_path):
    parts, cause, expected = UNCLEAR[name]
    for data in both_ways(tmp_path, parts):
        message, then = refused(data)
        assert re.search(cause, message), message
        assert summary(then[0]) == expected


def test_what_is_guessed_is_said_and_can_be_overruled(tmp_path):
    data = draw(tmp_path / "a", FOUR, "{no_label,unknown}/{1..3}.png", {"moss/1_mask.png": mask})
    notes = " ".join(inspected(data)["notes"])
    assert all(words in notes for words in ("'no_label' is taken to mean no", "'unknown' is taken as a class", "masks"))
    assert summary(inspected(data, "literal=true")) == "fern 4, moss 5, no_label 3, unknown 3"
    assert summary(inspected(data, "ignore=unknown")) == f"{PLAIN}; 7 left out"

    data = draw(tmp_path / "b", *TABLES["a table against the folders"][0])
    assert "t.csv decides the labels" in " ".join(inspected(data)["notes"])
    assert summary(inspected(data, "classes_from=folders")) == "leeds 4, porto 4"

    data = draw(tmp_path / "c", f"{{leeds,porto}}/{TWO}")
    assert "classes_from=subfolders" in " ".join(inspected(data)["notes"])
    assert summary(inspected(data, "classes_from=subfolders")) == PLAIN

    notes = inspected(draw(tmp_path / "d", *FOLDERS["a class that test lacks"][0]))["notes"]
    assert notes == ["Your test split has no image of 'fern', which will be trained, but untested."]


def test_a_lone_class_with_folders_in_it_is_no_wrapper(tmp_path):
    message, (then,) = refused(draw(tmp_path / "data", "all/{1..9}.png", f"all/{FOUR}"))
    assert "one class, 'all'" in message and summary(then) == f"{PLAIN}; 9 left out"


def test_a_table_that_cannot_be_read_is_passed_over_only_if_it_is_not_needed(tmp_path):
    data = draw(tmp_path / "data", "images/{1..8}.png", {"train.csv": LABELS, "notes.csv": NOT_UTF_8})
    assert "passed over: notes.csv is not UTF-8" in " ".join(inspected(data)["notes"])
    (data / "notes.csv").rename(data / "test.csv")
    assert "test.csv is not UTF-8" in refused(data)[0]
    (data / "test.csv").replace(data / "train.csv")
    assert "train.csv is not UTF-8" in refused(data)[0]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("t.txt", rows("", "my pics/{n}.png {label}", EIGHT, ["0", "1"]), "0 4, 1 4"),
        ("t.txt", rows("Our list\n", "my pics/{n}.png\t{label}", EIGHT, ["moss", "tree fern"]), "moss 4, tree fern 4"),
        ("t.txt", rows("path label", "{n}.png {label}", EIGHT), PLAIN),
        ("t.txt", rows("", "{label} my pics/{n}.png", EIGHT, "01"), "0 4, 1 4"),
        ("t.txt", rows("path\tlabel", "{n}.png\t{label}", EIGHT).encode("utf-16"), PLAIN),
        ("t.csv", ("\ufeff" + rows("path,label", "{n}.png,{label}", EIGHT)).encode("utf-16-be"), PLAIN),
        ("t.csv", rows("", "my pics/{n}.png,{label}", EIGHT), PLAIN),
        ("t.csv", rows("image,label", "/data/upload/my pics/{n}.png,{label}", EIGHT), PLAIN),
        ("t.csv", rows("image,label", "https://example.org/a/{n}.png,{label}", EIGHT), PLAIN),
        ("t.csv", rows("image,moss,fern,reed,site", "{n},{label},0.0,a", EIGHT, ["1.0,0.0", "0.0,1.0"]), PLAIN),
        ("t.csv", rows("path,label", "{n},{label}", range(1, 13), ["0", "1", "0.0", "1.00"]), "0 6, 1 6"),
        ("t.csv", rows("path,label", "{n},{label}", EIGHT, ["0.0", "1.0"]), "0.0 4, 1.0 4"),
        (
            "t.csv",
            rows("path,moss,fern", "{n},{label}", EIGHT, ["1.0e+00,0", "0,1"]) + "Total,4,4",
            f"{PLAIN}; 1 left out",
        ),
        ("t.csv", rows("path,label", "{n},{label}", EIGHT, ["7", "007"]), "007 4, 7 4"),
        ("t.csv", rows("path,label", "{n},{label}", range(1, 13), ["0", "1", "-1"]), "0 4, 1 4; 4 left out"),
        ("t.csv", rows("path,label", "{n},{label}", range(1, 13), ["0", "1", "-1.0", "nan"]), "0 3, 1 3; 6 left out"),
        ("t.csv", rows("path,label", "{n},{label}", range(1, 13), ["-2", "-1", "0"]), "-1 4, -2 4, 0 4"),
        (
            "t.csv",
            rows("path;label", "{n};{label}", EIGHT, ["Apple, rust", "Pear, rust"]),
            "Apple, rust 4, Pear, rust 4",
        ),
        ("t.csv", rows("path,label", "{n},{label}", EIGHT, ["fern", "tree fern"]), "fern 4, tree fern 4"),
        (
            "t.csv",
            rows(
                "path,label,split",
                "{n},{label}",
                range(1, 13),
                [f"{k},{s}" for s in ("train", "dev", "train") for k in ("moss", "fern")],
            ),
            "fern 6, moss 6; train 8, val 4",
        ),
        ("t.jsonl", rows("", '{"file_name": "{n}.png", "label": {label}}', EIGHT, "01"), "0 4, 1 4"),
    ],
    ids=range(21),
)
def test_a_table_that_is_given(name, text, expected, tmp_path):
    assert summary(inspected(draw(tmp_path / "data", "my pics/{1..12}.png", {name: text}) / name)) == expected


@pytest.mark.parametrize(
    "labels",
    [
        ["moss", "fern", "moss|fern"],
        ["moss|fern", "moss|reed"],
        ["moss", "fern", "moss; reed"],
        ["moss", "fern", '"moss, fern"'],
        ["moss", "fern", "moss fern"],
        ["moss", "fern", "moss+fern"],
        ['"moss,fern"', '"fern,moss"'],
        ["0", "16 0"],
        ["\"['moss', 'fern']\"", "['moss']"],
    ],
    ids=str,
)
def test_a_cell_with_several_labels_is_refused_as_that(labels, tmp_path):
    draw(tmp_path, "{1..12}.png", {"t.csv": rows("path,labels", "{n}.png,{label}", range(1, 13), labels)})
    message, (literally,) = refused("t.csv")
    assert "holds several labels" in message and len(literally["classes"]) == len(labels)


def test_several_labels_in_columns_or_in_rows_are_refused_too(tmp_path):
    draw(tmp_path, "{1..8}.png", {"wide.csv": rows("path,moss,fern", "{n}.png,{label}", EIGHT, ["1,1", "0,1"])})
    assert "holds several labels: 'moss' and 'fern'" in refused("wide.csv")[0]
    draw(tmp_path, {"long.csv": in_folders("path,label", "{n}.png,{label}", EIGHT)})
    assert "8 of 8 images have several labels" in refused("long.csv")[0]


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("split", "001122000000", "train 8, val 2, test 2"),
        ("partition", "001111111111", "train 10, test 2"),
        ("is_valid", "110000000000", "train 10, val 2"),
        ("is_training_image", "001111111111", "train 10, test 2"),
    ],
)
def test_numbered_splits_are_asked_about(column, values, expected, tmp_path):
    lines = "".join(f"{n}.png,{'ab'[n % 2]},{value}\n" for n, value in enumerate(values))
    draw(tmp_path, "{0..11}.png", {"t.csv": f"path,label,{column}\n{lines}"})
    assert list(map(summary, refused("t.csv")[1])) == [f"a 6, b 6; {expected}", "a 6, b 6"]


def test_a_table_finds_its_images_but_never_a_namesake(tmp_path):
    draw(tmp_path, "a/{1..9}.png", "spare/10.png", "b/deep/x.jpg")
    table, there = tmp_path / "t.csv", [tmp_path / f"a/{n}.png" for n in range(1, 10)]
    assert find_images(table, [*(f"{n}.png" for n in range(1, 11))], "a") == [*there, None]
    assert find_images(table, ["A\\1.PNG", "a/10.png", "x", "deep/x.jpg", ""]) == [
        there[0],
        None,
        *[tmp_path / "b/deep/x.jpg"] * 2,
        None,
    ]
    draw(tmp_path, {"lists/t.csv": rows("path,label", "a/{n}.png,{label}", EIGHT)})
    assert summary(refused("lists/t.csv")[1][0]) == PLAIN


@pytest.mark.parametrize(
    ("name", "labelled"),
    [("imagefolder", 12), ("a competition", 8), ("masks in each class", 8), ("numbers for the class folders", 12)],
)
def test_an_audit_reads_new_images_in_the_same_way(name, labelled, tmp_path):
    listing = list_incoming(draw(tmp_path / "data", *(FOLDERS | TABLES)[name][0]), DataParams())
    images, unknown = with_classes(listing, ["fern", "moss"], {})
    assert (len(images), sum(bool(image.label) for image in images), unknown) == (labelled, labelled, {})

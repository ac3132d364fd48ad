import json

import needs
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cbmflow.data.ledger import Ledger
from cbmflow.data.readers.registry import list_data
from cbmflow.data.sample import draw_sample
from cbmflow.data.snapshot import Snapshot
from cbmflow.errors import UserError
from cbmflow.files import sha256
from cbmflow.params import DataParams


def write(path, images, names=None, **labels):
    features = {column: {"names": names, "_type": "ClassLabel"} for column in labels} if names else {}
    cells = pa.array(images, pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    table = pa.table({"img": cells, **labels}, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=7)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    draw_sample(folder := tmp_path_factory.mktemp("signs"), per_class=2)
    return [{"bytes": file.read_bytes(), "path": file.name} for file in sorted(folder.glob("*/*"))]


def test_parquet_gives_the_model_that_folders_gave(trained, first):
    items = trained.read("snapshot/manifest.json")["images"]
    classes = sorted(first.outcome["classes"], reverse=True)
    for split, name in {"train": "train", "val": "validation", "test": "test"}.items():
        rows = [item for item in items if item["split"] == split]
        cells = [{"bytes": (trained.photos / item["path"]).read_bytes(), "path": None} for item in rows]
        file = trained.root / "hub" / "data" / f"{name}-00000-of-00001.parquet"
        write(file, cells, classes, label=[classes.index(item["label"]) for item in rows])
    outcome = trained("run", trained.root / "hub")
    assert outcome["embedded"] == 0 and not {"layer", "head"} & set(outcome["computed"])
    assert outcome["accuracy"] == first.outcome["accuracy"]
    assert trained("predict", outcome["example"])[0]["label"] in classes


def test_rows_without_a_label_or_an_image_are_listed(tmp_path, images):
    cells = [*images, None, {"bytes": None, "path": "/etc/hostname"}, {"bytes": b"text", "path": "../x"}, images[0]]
    write(tmp_path / "all.parquet", cells, label=["007", "NA"] * 6 + ["007", None])
    listing = list_data(tmp_path / "all.parquet")
    seen, skipped = Snapshot(tmp_path / "snapshot").take(listing, Ledger(), lambda: None)
    assert [(image.sha256, image.label, image.given) for image in seen] == [
        (sha256(cell["bytes"]), label, None) for cell, label in zip(images, ["007", "NA"] * 5, strict=True)
    ]
    assert len({image.path for image in seen}) == 10
    assert [file.reason[:12] for file in skipped] == ["no label", "its row hold", "its row hold", "not an image"]


def test_an_unlabelled_test_split_is_replaced_by_a_carved_one(tmp_path, images):
    write(tmp_path / "train" / "0000.parquet", images, ["a", "b"], label=[0, 1] * 5)
    write(tmp_path / "test" / "0000.parquet", images, ["a", "b"], label=[-1] * 10)
    listing = list_data(tmp_path)
    assert {found.split for found in listing.files} == {"train"} and len(listing.stray) == 10


def test_what_is_ambiguous_or_damaged_is_named(tmp_path, images):
    file = tmp_path / "train.parquet"
    write(file, images, ["a", "b", "c"], fine_label=[0, 1] * 5, coarse_label=[1, 2] * 5)
    with pytest.raises(UserError, match=r"fine_label, coarse_label with --set data\.label"):
        list_data(tmp_path)
    assert list_data(tmp_path, DataParams(label="coarse_label")).classes == ["b", "c"]
    write(tmp_path / "extra.parquet", images, label=[0, 1] * 5)
    with pytest.raises(UserError, match="belongs to no split"):
        list_data(tmp_path)
    assert list_data(tmp_path / "extra.parquet", names={"0": "cat", "1": "dog"}).classes == ["cat", "dog"]
    write(tmp_path / "extra.parquet", images, ["a"], label=[0, 1] * 5)
    with pytest.raises(UserError, match="no class name for label"):
        list_data(tmp_path / "extra.parquet")
    write(tmp_path / "extra.parquet", images, ["crane", "crane"], label=[0, 1] * 5)
    with pytest.raises(UserError, match="several classes 'crane'"):
        list_data((tmp_path / "extra.parquet").rename(tmp_path / "blob"))
    write(tmp_path / "small" / "train.parquet", images, ["a", "b"], label=[0, 1] * 5)
    (tmp_path / "small" / "teaser.png").touch()
    with pytest.raises(UserError, match="folder of one dataset"):
        list_data(tmp_path)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match="download it again"):
        list_data(file)


def test_class_folders_win_over_a_table_beside_them(tmp_path):
    draw_sample(tmp_path, per_class=3)
    (tmp_path / "predictions.parquet").write_bytes(b"")
    assert len(list_data(tmp_path).files) == 15


def test_cifar_is_listed():
    listing = list_data(needs.shared("cifar100"))
    assert (len(listing.classes), len(listing.files)) == (100, 60_000)
    assert sum(found.split == "test" for found in listing.files) == 10_000

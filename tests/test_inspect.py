"""`cbmflow inspect`, and what a run and a prediction make of the same data."""

import base64
import io
import json
import re
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from browser import chromium, cut_off
from click.testing import CliRunner
from conftest import CONCEPTS, PLAIN_METHOD, QUICK_MODELS, Cli, contents, saved, shell, zipped
from drawn import answer, draw, inspected, photo, refused, rows, summary
from PIL import Image
from starlette.testclient import TestClient

import cbmflow
from cbmflow.cli import main
from cbmflow.data.queries import queries_in
from cbmflow.data.sample import SIGNS, draw_scene
from cbmflow.data.unpacked import UnpackedArchive
from cbmflow.errors import UserError
from cbmflow.params import DataParams
from cbmflow.serving import application

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

FOUR = "{moss,fern}/{1..4}.png"


def pictures_on(page):
    found = re.findall(r'<img src="data:image/jpeg;base64,([^"]*)"', Path(page).read_text())
    return [Image.open(io.BytesIO(base64.b64decode(data))) for data in found]


def test_it_shows_what_a_run_would_use_and_writes_nothing_else(tmp_path):
    cut = {"train/moss/cut.jpg": saved(photo("cut", 200), "JPEG")[:-500], "train/moss/empty.png": b""}
    draw(tmp_path / "data", f"train/{FOUR}", "test/{moss,fern}/5.png", "train/<b>reed/{1..3}.png", cut)
    draw(tmp_path, {"list.txt": "Our vocabulary\n<i>a stem\nthorns"})
    before = contents(tmp_path)
    found = inspected("data", "concepts.file=list.txt")
    assert summary(found) == "<b>reed 3, fern 5, moss 5; train 11, test 2; 2 left out"
    assert [file["path"] for file in found["skipped"]] == list(cut)
    assert (found["bit_depth"], found["concepts"]) == (8, ["<i>a stem", "thorns"])
    assert found["class_splits"]["<b>reed"] == {"train": 3, "test": 0}
    page = Path(found["report"])
    assert len(pictures_on(page)) == 13 and not re.search("<[bi]>", page.read_text())
    assert contents(tmp_path) == before | {str(page.relative_to(tmp_path)): page.read_bytes()}
    assert not pictures_on(answer("inspect", "data", "--no-photos")["report"])
    text = CliRunner().invoke(main, ["inspect", "data"]).stdout
    assert "  5  fern (4 train, 1 test)\n" in text and "val will be carved from train" in text


@pytest.mark.parametrize("width", [390, 1280])
def test_its_page_shows_several_classes_on_one_screen(tmp_path, width):
    draw(tmp_path / "data", "{moss,fern}/{1..6}.png")
    report = Path(inspected("data")["report"])
    with chromium() as browser:
        page = browser.new_page(viewport={"width": width, "height": 1100})
        page.goto(report.absolute().as_uri())
        boxes = [picture.bounding_box() for picture in page.locator("img").all()]
        assert len(boxes) == 12 and not cut_off(page)
    assert all(box["width"] > 80 and box["y"] + box["height"] < 1100 for box in boxes)


def test_it_refuses_what_a_run_would(tmp_path):
    draw(tmp_path / "data", "fern/{1..9}.png", "moss/{1..2}.png", {"moss/3.png": b""})
    assert "'moss' is too small to split" in refused("data")[0]
    assert "no data to inspect" in answer("inspect")["error"]


def test_its_pictures_are_decoded_as_in_training(tmp_path):
    def flat(level):
        return lambda name: Image.fromarray(np.full((8, 8), level, np.uint16))

    draw(tmp_path / "data", {"dark/{1..3}.png": flat(800), "light/{1..3}.png": flat(4095)})
    assert [picture.getpixel((0, 0))[0] for picture in pictures_on(inspected("data")["report"])] == [50] * 3 + [255] * 3


def parquet(path, labels):
    images = [{"bytes": saved(photo(str(n))), "path": f"{n}.png"} for n in range(len(labels))]
    pq.write_table(pa.table({"image": images, "label": labels}), path)


def test_it_reads_parquet_and_imports_no_model(tmp_path):
    (tmp_path / "hub").mkdir()
    parquet(tmp_path / "hub" / "train-0.parquet", ["moss", "fern"] * 3 + ["unlabeled"])
    parquet(tmp_path / "hub" / "dev-0.parquet", ["moss", "fern"])
    script = """
import atexit, sys, cbmflow.cli
atexit.register(lambda: print({"torch", "prefect", "mlflow", "dvc", "matplotlib"} & set(sys.modules)))
cbmflow.cli.main(["inspect", "hub", "--json"])
"""
    printed = shell(sys.executable, "-c", script, cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
    assert printed.endswith("set()\n")
    found = json.loads(printed.removesuffix("set()\n"))
    assert summary(found) == "fern 4, moss 4; train 6, val 2; 1 left out" and len(pictures_on(found["report"])) == 8


def test_predictions_may_be_asked_of_tables_archives_and_parquet(tmp_path):
    def names(path):
        return [name for name, _ in queries_in(Path(path), DataParams(), UnpackedArchive(tmp_path / "unpacked"))]

    draw(tmp_path / "new", "pics/{1..2}.png", {"test.csv": "id,class,category\n2,a,b\n1,a,b\n2,a,b\n3,a,b\n"})
    draw(
        tmp_path, {"new.zip": zipped(contents(tmp_path / "new")), "list.txt": "new/pics/1.png", "no.csv": "path\nx.png"}
    )
    parquet(tmp_path / "new.parquet", [["a", "b"]])
    assert names("new/test.csv") == ["new/pics/2.png", "new/pics/1.png"]
    assert names("list.txt") == ["new/pics/1.png"]
    assert names("new.zip") == ["new.zip/pics/1.png", "new.zip/pics/2.png", "new.zip/test.csv"]
    assert names("new.parquet") == ["new.parquet/0.png"]
    with pytest.raises(UserError, match="all paths lead to no file"):
        names("no.csv")


def in_twelve_bits(name):
    scene = draw_scene(SIGNS[name.split("/")[-2]], np.random.default_rng(list(name.encode())))
    return Image.fromarray((np.asarray(scene.convert("L")) / 255 * 4095).round().astype(np.uint16))


@pytest.mark.long(seconds=90)
def test_a_model_keeps_its_depth_and_reports_a_class_that_was_not_tested(tmp_path, prefect_env, loaded_once):
    cli, untested = Cli(tmp_path / "workspace", prefect_env), "warning sign"
    for label in SIGNS:
        draw(tmp_path / "data", {f"seg_train/{label}/{{1..8}}.png": in_twelve_bits})
        draw(tmp_path / "data", {f"seg_test/{label}/{{9..10}}.png": in_twelve_bits} if label != untested else {})
    draw(tmp_path, {"concepts.txt": "\n".join(CONCEPTS)})
    settings = [*QUICK_MODELS, *PLAIN_METHOD, "concepts.file=concepts.txt", "audit.examples=0", "audit.controls=false"]
    settings += ["filters.presence=-1", "filters.agreement=-1"]
    result = cli.invoke("run", "data", "--json", *(f"--set={setting}" for setting in settings))
    assert result.exit_code == 0, result.output
    outcome, said = json.loads(result.stdout), result.stderr
    assert said.index("48 images in 5 classes") < said.index("untested") < said.index("Reading the images")
    (finding,) = (finding for finding in outcome["findings"] if finding["kind"] == "untested_class")
    assert f"'{untested}' was tested on no image" in finding["message"] and outcome["accuracy"] >= 0.75
    assert "scaled from 12 bits" in Path(outcome["report"]).read_text()
    assert Path(cli("inspect")["report"]).parent == cli.root / "reports" / "inspect"

    # So dark that it would fit 8 bits. The model must still take it for a 12-bit image.
    levels = np.asarray(in_twelve_bits("stop sign/new")) // 17
    right = Image.fromarray((levels / 4095 * 255).round().astype(np.uint8))
    draw(tmp_path / "new", {"deep.png": saved(Image.fromarray(levels)), "right.png": saved(right)})
    draw(tmp_path, {"new.zip": zipped(contents(tmp_path / "new")), "new/t.csv": rows("id", "{label}", [0], ["deep"])})
    logits = [row["logit"] for row in cli("predict", "new.zip", "new/t.csv")]
    assert len(logits) == 3 and logits == pytest.approx([logits[1]] * 3, abs=1e-4)

    model = cbmflow.load("models:/cbmflow@champion", cli.root)
    body = {"inputs": [base64.b64encode((tmp_path / "new" / "deep.png").read_bytes()).decode()]}
    reply = TestClient(application(lambda: (1, model)), "http://127.0.0.1").post("/invocations", json=body)
    assert reply.json()["predictions"][0]["logit"] == pytest.approx(logits[1], abs=1e-4)
    cli("export", tmp_path / "exported")
    assert json.loads((tmp_path / "exported" / "model.json").read_bytes())["format"] == 5
    exported = cbmflow.load(tmp_path / "exported")
    assert np.array_equal(exported.encoder.view(tmp_path / "new" / "deep.png"), exported.encoder.view(right))

    again = cli.run(data__bit_depth=14)
    assert again["embedded"] == 48 and again["data_version"] != outcome["data_version"]

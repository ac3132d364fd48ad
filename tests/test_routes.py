"""Whole runs on data that comes in other ways than as class folders."""

import csv
import io
import shutil
import tarfile
from html.parser import HTMLParser
from pathlib import Path

import duckdb
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from conftest import PLAIN_METHOD, QUICK_MODELS, Cli, contents, shell, zipped
from scripted_llm import completion

from cbmflow.data.sample import SIGNS, draw_sample


def write_table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows(rows)


def test_every_route_gives_the_same_model(first, trained, tmp_path, file_server):
    photos = contents(first.photos)
    flat = {f"{n}.PNG": (name.partition("/")[0], data) for n, (name, data) in enumerate(sorted(photos.items())[::-1])}
    rows = [("path", "label"), *((name, label) for name, (label, _) in flat.items())]
    (folder := tmp_path / "flat").mkdir()
    for name, (_, data) in flat.items():
        (folder / name).write_bytes(data)
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    write_table(folder / "labels.tsv", rows)
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.add(folder, "wrapper")
    file_server.content = packed.getvalue()
    book.save(folder / "labels.xlsx")
    codes = {label: f"n0144076{k}" for k, label in enumerate(SIGNS)}
    write_table(tmp_path / "names.csv", [(code, label) for label, code in codes.items()])
    (tmp_path / "photos.zip").write_bytes(
        zipped({f"{codes[label]}/{name}": data for name, (label, data) in flat.items()})
    )
    columns = {"image": [{"bytes": data} for _, data in flat.values()], "label": [label for label, _ in flat.values()]}
    pq.write_table(pa.table(columns), tmp_path / "photos.parquet")

    for data in (
        folder / "labels.xlsx",
        f"{file_server.url}/a.tgz",
        tmp_path / "photos.zip",
        tmp_path / "photos.parquet",
    ):
        for name in ("ledger.json", "dvc.lock"):  # so that each splits afresh
            (trained.root / name).unlink()
        outcome = trained("run", data, f"--set=data.names={tmp_path / 'names.csv'}")
        assert (outcome["model_id"], outcome["images"]) == (first.outcome["model_id"], first.outcome["images"])
    assert len(file_server.requests) == 1 and not list(trained.root.glob(".cbmflow/cache/*-archive"))


def test_groups_columns_and_a_class_that_only_the_test_split_has(trained):
    rows = [
        (f"photos/{label}/00{n}.jpg", label, "test" if n > 7 else "train", f"camera {n}", "day" if n % 2 else "night")
        for label in SIGNS
        for n in range(10)
    ]
    rows.append(("photos/stop sign/009.jpg", "stop signs 2", "test", "camera 9", "day"))
    rows.append(("photos/stop sign/000.jpg", "warning sign", "train", "camera 0", "night"))
    write_table(trained.root / "list.csv", [("file", "class", "split", "camera", "time"), *rows])
    outcome = trained("run", trained.root / "list.csv", "--set=data.group=camera")

    images, camera = trained.read("snapshot/manifest.json")["images"], {row[0]: row[3] for row in rows}
    assert len({(camera[image["path"]], image["split"]) for image in images}) == 10
    assert outcome["classes"] == list(SIGNS) and outcome["images"]["test"] == 10
    found = {(finding["kind"], *finding["classes"]) for finding in outcome["findings"]}
    assert {("unknown_classes", "stop signs 2"), ("label_error", "stop sign", "warning sign")} <= found
    with duckdb.connect(trained.root / ".cbmflow" / "store.duckdb", read_only=True) as db:
        query = "SELECT count(*) FROM predictions WHERE version = 2 AND label = predicted AND path LIKE '%9.jpg'"
        [(right,)] = db.sql(query).fetchall()
    by_camera, by_time = trained.read("reports/v2/audit.json")["columns"]
    day = next(each["accuracy"] for each in by_time["slices"] if each["value"] == "day")
    assert by_camera["groups"] and (day["right"], day["images"]) == (right, 5)
    page = Path(outcome["report"]).read_text()
    assert "By time" in page and "all others allow for other groups" in page


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names = set()
        self.feed(page.read_text())

    def handle_starttag(self, tag, attributes):
        self.names |= {tag, *dict(attributes)}


def test_text_stays_text_and_secrets_are_not_kept(first, tmp_path, llm_server, file_server, prefect_home):
    cli, marker = Cli(tmp_path / "deep" / "workspace", first.env), "$(touch ran)`touch ran`"
    labels = ["</script><blink>stop", "x'); DROP TABLE images;--", "=cmd|calc", "../../up", f"--force {marker} ${{a}}"]
    concepts = ["<blink>a red octagon", "=a blue circle", "x'; drop table concepts --", 'a" onblink="white bar']
    llm_server.script = lambda _: completion("\n".join(f"- {concept}" for concept in concepts))
    draw_sample(tmp_path / "drawn", per_class=3)
    photos = sorted(contents(tmp_path / "drawn").items())
    names = [f'-{n}" onblink="<blink>{marker}.jpg' for n in range(len(photos))]
    rows = [(name, labels[n // 3], "<blink>") for n, name in enumerate(names)]
    write_table(tmp_path / "list.csv", [("path", "label", "<blink>site"), *rows])
    members = {name: data for name, (_, data) in zip(names, photos, strict=True)}
    file_server.content = zipped(members | {"list.csv": (tmp_path / "list.csv").read_bytes()})
    url = file_server.url.replace("//", "//me:pw-5d1c07@") + "/photos.zip?token=tk-8e22b4"
    settings = [
        *QUICK_MODELS,
        *PLAIN_METHOD,
        "head.nec=10",
        "audit.examples=0",
        "audit.controls=false",
        "filters.presence=-1",
        "filters.agreement=-1",
    ]

    results = [cli.invoke("run", url, *(f"--set={setting}" for setting in settings)), cli.invoke("audit", url)]
    assert [result.exit_code for result in results] == [0, 0], results[0].output + results[1].output
    assert [path for path, password in file_server.requests if password] == ["/photos.zip?token=tk-8e22b4"] * 2
    assert llm_server.requests and "on the 15 with a label" in results[1].stdout
    (image := tmp_path / names[0]).write_bytes(photos[6][1])
    cli("predict", image, "--output", tmp_path / "out.csv")
    cells = list(csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))[1]
    assert {"'=cmd|calc", "'=a blue circle"} <= set(cells)

    with duckdb.connect(cli.root / ".cbmflow" / "store.duckdb", read_only=True) as db:
        assert set(db.sql("SELECT path, label FROM images").fetchall()) == {row[:2] for row in rows}
        assert {concept for (concept,) in db.sql("SELECT concept FROM concepts").fetchall()} == set(concepts)
    trained_page, audit_page = cli.root.glob("reports/*/audit.html")
    for page in (trained_page, audit_page):
        assert "&lt;blink&gt;" in page.read_text() and not {"blink", "onblink"} & Tags(page).names
    assert not [path for path in (*tmp_path.rglob("*"), *Path.cwd().glob("ran")) if path.name in ("ran", "up")]

    history = shell("git", "log", "--all", "--patch", cwd=cli.root)
    stored = contents(cli.root) | contents(prefect_home, "prefect/") | {"git": history.encode()}
    stored |= {f"output {n}": result.output.encode() for n, result in enumerate(results)}
    # The search does reach what each of them records.
    for place, recorded in (
        ("prefect/", b"Audited cbmflow"),
        (".cbmflow/mlflow/", b"/photos.zip"),
        ("git", b"/photos.zip"),
    ):
        assert any(recorded in data for name, data in stored.items() if name.startswith(place))
    assert url.encode() in stored.pop(".cbmflow/addresses.json")
    for secret in (llm_server.key, "pw-5d1c07", "tk-8e22b4"):
        assert not [name for name, data in stored.items() if secret.encode() in data]


def test_codes_for_classes_get_a_request_for_names(first, tmp_path):
    cli = Cli(tmp_path / "workspace", first.env)
    for number, label in enumerate(SIGNS):
        shutil.copytree(first.photos / label, tmp_path / "photos" / str(number))
    assert "'0', '1', '2' and 2 more. Give a name mapping" in cli.refusal("run", tmp_path / "photos")

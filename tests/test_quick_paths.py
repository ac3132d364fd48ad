"""The ways round PyTorch, MLflow and Prefect give what those would."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import CLIP, Cli, add_images, shell, until
from PIL import Image

from cbmflow.data.sample import SIGNS, draw_scene
from cbmflow.encoders import compiled
from cbmflow.encoders.batching import SharedBatches
from cbmflow.encoders.image import Encoder
from cbmflow.encoders.remembered import remembering
from cbmflow.encoders.spec import resolve
from cbmflow.stores.mlflow.direct import DirectReader, reader_of
from cbmflow.stores.mlflow.registry import Registry
from cbmflow.stores.workspace import Workspace

WITH_IMPORTS = """
import atexit, sys
from cbmflow.cli import main
atexit.register(lambda: print(sorted({"torch", "mlflow", "prefect"} & sys.modules.keys())))
main()
"""
SCENE = draw_scene(SIGNS["stop sign"], np.random.default_rng(0))


def in_a_process(cli, *arguments):
    """The command's JSON, and which of the slow libraries it imported."""
    printed = shell(sys.executable, "-c", WITH_IMPORTS, *arguments, "--json", cwd=cli.root)
    document, _, imported = printed.strip().rpartition("\n")
    return json.loads(document), imported


@pytest.mark.parametrize(("name", "view"), [(CLIP, "crop"), (CLIP, "whole"), ("timm:resnet18.a1_in1k", "crop")])
def test_a_compiled_encoder_gives_the_same_bits(name, view, tmp_path, monkeypatch):
    monkeypatch.setattr(compiled, "_note", lambda _: tmp_path / "note.json")
    encoder = Encoder(spec := resolve(name, "backbone.model", view)).cpu()
    assert compiled.open_compiled(spec) is None
    encoder.leave_note()
    quick, sizes = compiled.open_compiled(spec), np.random.default_rng(0).integers(8, 900, (60, 2)).tolist()
    images = [SCENE.resize(size, Image.Resampling.NEAREST) for size in [*sizes, (224, 224), (225, 224), (1, 1)]]
    assert all(np.array_equal(quick.view(image), encoder.view(image)) for image in images)
    np.testing.assert_array_equal(*(next(each.embed_all(images[:6])) for each in (quick, encoder)))
    note = json.loads((tmp_path / "note.json").read_bytes())
    (tmp_path / "note.json").write_text(json.dumps(note | {"crc": note["crc"] ^ 1}))
    assert compiled.open_compiled(spec) is None


def test_reading_commands_import_no_slow_library(first):
    photo = first.photos / "stop sign" / "000.jpg"
    for arguments in (["predict", photo], ["history"], ["concepts"]):
        assert in_a_process(first, *arguments) == (first(*arguments), "[]")


def test_the_direct_reader_agrees_with_mlflow(trained):
    workspace = Workspace.at(trained.root)
    client, made = (registry := Registry.of(workspace)).client, registry.client.get_model_version("cbmflow", "1")
    for _ in range(2):
        with registry._current():
            client.create_model_version(
                "cbmflow", made.source, made.run_id, {"note": "by hand"}, model_id=made.model_id
            )
    client.delete_model_version("cbmflow", "2")
    registry.set_alias("other", 3)
    direct = reader_of(workspace)
    assert isinstance(direct, DirectReader)
    assert [entry.version for entry in direct.listed()] == [1, 3]
    assert (direct.listed(), direct.aliases()) == (registry.listed(), registry.aliases())
    assert direct.metrics(3) == registry.metrics(3)
    with direct.download(3) as ours, registry.download(3) as theirs:
        assert (ours / "bottleneck.safetensors").read_bytes() == (theirs / "bottleneck.safetensors").read_bytes()


class Started(Exception):
    pass


@pytest.mark.long(seconds=60)
def test_a_run_with_nothing_new_starts_nothing_and_any_change_starts_it(trained, monkeypatch):
    whole = trained.run()
    in_a_process(trained, "run")
    assert in_a_process(trained, "run") == (whole | {"computed": {}}, "[]")

    def refuse(_):
        raise Started

    monkeypatch.setattr("cbmflow.runtime.prefect_server.started", refuse)
    cli = Cli(trained.root, {})

    def starts(*arguments):
        try:
            return not cli("run", *arguments)
        except Started:
            return True

    assert not starts("--set=head.nec=3") and starts("--set=head.nec=4")
    names = "reports/v1/audit.html", "concepts/raw.json", ".cbmflow/store.duckdb", "dvc.lock"
    patterns = "snapshot/images/*/*", ".dvc/cache/files/*/*/*", ".cbmflow/mlflow/**/model.json", "versions/*.json"
    for path in [*(cli.root / name for name in names), *(next(cli.root.glob(pattern)) for pattern in patterns)]:
        path.rename(aside := cli.root.with_name("aside"))
        assert starts(), path
        aside.rename(path)
        assert not starts(), path
    (concepts := cli.root / "concepts.txt").write_text((listed := concepts.read_text()) + "\na hat")
    assert starts()
    concepts.write_text(listed)
    assert not starts()
    add_images(cli.photos, 1)
    assert starts()


def test_no_view_is_embedded_twice(tmp_path):
    sizes, views = [], [np.full((2, 2, 3), level, np.uint8) for level in (1, 2, 1, 3)]
    encoder = SimpleNamespace(view=None, embed=lambda some: sizes.append(len(some)) or np.stack(some)[:, 0, 0] / 2)
    for count in (3, 4, 4):
        with remembering(encoder, tmp_path / "views") as wrapped:
            assert wrapped.embed(views[:count])[:, 0].tolist() == [0.5, 1, 0.5, 1.5][:count]
    assert sizes == [2, 1]


def test_requests_that_wait_share_a_batch_and_get_their_own_rows():
    batches, sizes, go_on = SharedBatches(), [], threading.Event()

    def embed(views):
        sizes.append(len(views))
        go_on.wait()
        return np.stack(views)

    encoder = SimpleNamespace(embed=embed, runtime=lambda: SimpleNamespace(batch_size=8, full_load=4))
    with ThreadPoolExecutor(8) as pool:
        sent = [pool.submit(batches.embed, encoder, [np.full(1, 0)] * 2)]
        until(lambda: sizes)
        sent += [pool.submit(batches.embed, encoder, [np.full(1, n)] * 2) for n in range(1, 8)]
        until(lambda: len(batches._waiting) == 7)
        go_on.set()
    assert [request.result().ravel().tolist() for request in sent] == [[n, n] for n in range(8)]
    assert sizes == [2, 8, 4, 2]
    with pytest.raises(ValueError, match="same shape"):
        batches.embed(encoder, [np.zeros(1), np.zeros(2)])

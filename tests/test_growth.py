"""What is done in another way for many images gives what the plain way gives."""

import base64
import json
import subprocess
import sys
import time
from pathlib import Path

import needs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbmflow import ConceptBottleneck, files
from cbmflow.audit import baselines, similar
from cbmflow.cli.common import _json_pieces
from cbmflow.data.dataset import Dataset, Item
from cbmflow.data.ledger import Ledger, LedgerEntry, recorded_signatures
from cbmflow.data.snapshot import Snapshot
from cbmflow.errors import CbmflowError, UserError
from cbmflow.method import sampling
from cbmflow.method.probe import fit_dense_probe
from cbmflow.params import parse
from cbmflow.stores import dvc, dvc_folders
from cbmflow.stores.duckdb import Database, shard_bytes
from cbmflow.stores.workspace import Workspace


def released_ledger(ledger):
    images = {
        sha256: {"split": entry.split, "group": entry.group, "signature": base64.b64encode(entry.signature).decode()}
        for sha256, entry in sorted(ledger.entries.items())
    }
    document = {"format": 1, "images": images, "paths": dict(sorted(ledger.paths.items()))}
    return (json.dumps(document, indent=1, ensure_ascii=False) + "\n").encode()


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text(), max_size=4))
def test_long_files_have_the_released_bytes_so_that_data_keeps_its_version(names):
    ledger = Ledger({name: LedgerEntry("val", name, name.encode()) for name in names}, {name: name for name in names})
    assert b"".join(ledger.pieces()) == released_ledger(ledger)
    items = [Item(name, name, name, "train", name) for name in names]
    dataset = Dataset(images=items, skipped=[], columns={name: {name: name} for name in names})
    dataset.split("train")
    assert files.long_json_bytes(dataset) == files.json_bytes(dataset)
    assert json.loads(b"".join(_json_pieces(iter(names)))) == names


def test_a_ledger_of_several_pieces_is_read_back_and_a_damaged_entry_is_refused(tmp_path):
    names = [f"{n:05}" for n in range(20_000)]
    ledger = Ledger({name: LedgerEntry("train", name, b"\0\1") for name in names}, {name: name for name in names})
    files.write_pieces(path := tmp_path / "ledger.json", ledger.pieces())
    assert path.read_bytes() == released_ledger(ledger) and Ledger.read(path) == ledger
    stamp = files.stamp(path)
    files.write_pieces(path, ledger.pieces())
    assert files.stamp(path) == stamp
    path.write_bytes(path.read_bytes().replace(b'"group"', b'"grape"', 1))
    with pytest.raises(UserError, match="damaged"):
        Ledger.read(path)


@pytest.mark.parametrize("text", [b"", b"{}", b'{"format": 1}', b'{"format": 1, "images": [], "paths": {}}', b"[1]"])
def test_a_ledger_without_its_parts_is_refused_and_not_taken_for_empty(tmp_path, text):
    (path := tmp_path / "ledger.json").write_bytes(text)
    with pytest.raises(UserError, match="damaged"):
        Ledger.read(path)


def test_a_ledger_is_read_as_an_editor_saves_it_but_not_if_it_is_cut_short(tmp_path):
    ledger = Ledger({name: LedgerEntry("val", name, name.encode()) for name in "ab"}, {"é/1.jpg": "a", "x.y": "b"})
    saved = json.dumps(json.loads(released_ledger(ledger)), indent=4, sort_keys=True).replace("\n", "\r\n")
    (path := tmp_path / "ledger.json").write_bytes(saved.encode("utf-8-sig"))
    assert Ledger.read(path) == ledger and recorded_signatures(path, {"b", "c"}) == {"b": b"b"}
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match="damaged"):
        Ledger.read(path)


def test_a_snapshot_gets_the_version_that_dvc_gives_it_and_only_new_images_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(dvc_folders, "_FILES_AT_ONCE", 7)
    read, md5_of = [], dvc_folders._file_md5
    monkeypatch.setattr(dvc_folders, "_file_md5", lambda path: read.append(Path(path).name) or md5_of(path))
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    dvc.init(tmp_path)
    snapshot = Snapshot(tmp_path / "snapshot")
    files.write(snapshot.root / "Thumbs.db", b"clutter")
    files.write(tmp_path / ".dvcignore", b"Thumbs.db")
    for name in ("params.yaml", "metrics.json", "ledger.json", "concepts/raw.json", "concepts/filtered.json"):
        files.write(tmp_path / name, b'{"a": 1}')

    def record(numbers):
        images = {files.sha256(b"%d" % n): b"%d" % n for n in numbers}
        for sha256, data in images.items():
            files.write(snapshot.file(sha256), data)
        snapshot.keep_only(images)
        files.write(snapshot.manifest, json.dumps(list(images)).encode())
        time.sleep(0.02)  # a tick of the file system's clock
        read.clear()
        version = dvc.record(tmp_path, lambda: None)["snapshot"]
        kept = dvc.cached_files(tmp_path, version)
        assert {name: kept[name].read_bytes() for name in kept.keys() - {"manifest.json"}} == images
        lock = parse((tmp_path / "dvc.lock").read_bytes())
        subprocess.run([sys.executable, "-m", "dvc", "commit", "--quiet", "--force"], cwd=tmp_path, check=True)
        assert parse((tmp_path / "dvc.lock").read_bytes()) == lock
        return kept, set(read) & images.keys()

    kept, _ = record(range(20))
    kept[lost := files.sha256(b"5")].unlink()
    assert not dvc.is_cached(tmp_path) and not kept.are_there() and "other" not in kept
    assert record(range(3, 21))[1] == {lost, files.sha256(b"20")} and dvc.is_cached(tmp_path)

    snapshot.file(lost).write_bytes(b"6")  # it is damaged, and a person commits that
    subprocess.run([sys.executable, "-m", "dvc", "commit", "--quiet", "--force"], cwd=tmp_path, check=True)
    assert record(range(3, 21))[1] == {lost}

    blocked = tmp_path / ".dvc/cache/files/md5" / dvc.md5_of(b"21")[:2]
    files.remove(blocked)
    blocked.touch()
    with pytest.raises(CbmflowError, match="could not copy"):
        record(range(3, 22))


def test_embeddings_go_in_though_duckdb_needs_more_memory_than_was_estimated(tmp_path, monkeypatch):
    monkeypatch.setattr("cbmflow.stores.duckdb._WRITER_BYTES", -(2**24) + 2**21)
    (workspace := Workspace(tmp_path)).pending.mkdir(parents=True)
    vectors, hashes = np.random.default_rng(0).random((512, 2048), np.float32), [str(n) for n in range(512)]
    (workspace.pending / "wide.parquet").write_bytes(shard_bytes("one", hashes, vectors))
    (database := Database(workspace)).load_shards()
    assert not any(workspace.pending.iterdir()) and np.array_equal(database.embeddings("one", hashes), vectors)


def test_a_sample_has_all_of_a_small_class_and_its_weights_give_each_class_its_share():
    def labelled(*sizes):
        labels = np.random.default_rng(0).permutation(np.repeat(["a", "b", "c"], sizes))
        return np.arange(len(labels))[:, None], labels

    rows, labels = labelled(150_000, 49_900, 100)
    some, their_labels = (sample := sampling.Sample(labels)).of(rows, labels)
    assert np.array_equal(labels[some[:][:, 0]], their_labels) and len(np.unique(some[:])) == len(their_labels)
    assert np.unique(their_labels, return_counts=True)[1].tolist() == [15_000, 4_990, 100]
    for sizes in ([150_000, 49_900, 100], [30_000, 10_000, 20], [50, 50, 5]):
        counts = np.unique(sample.of(*labelled(*sizes))[1], return_counts=True)[1]
        assert counts * sample.weights / (counts @ sample.weights) == pytest.approx(sizes / np.sum(sizes), rel=0.01)
        assert min(sum(sizes), 20_000) <= counts.sum() < 21_000
    assert sampling.Sample(labels[:24_000]).share == 1


@pytest.mark.parametrize(("rules", "even"), [("free", True), ("sensible", True), ("sensible", False)])
def test_a_head_and_a_probe_that_were_chosen_on_a_sample_are_as_good(rules, even, monkeypatch):
    rest = np.load(needs.shared("cifar100-embeddings/rest.npz"))
    features = (np.load(needs.shared("cifar100-embeddings/train.npz"))["codes"] * rest["scale"]).astype(np.float32)
    labels = rest["train_labels"] // 10 if even else rest["train_labels"].clip(max=5)
    train, val, (others, truth) = zip(
        *(np.split(each, [40_000, 43_000]) for each in (features[:, :256], labels)), strict=True
    )
    layer = baselines.blind_layer(train[0], 150, seed=0)

    def accuracies():
        model = ConceptBottleneck(nec=8, rules=rules).fit_head(*train, layer, [], val)
        assert model.head_.converged_ and model.head_.nec_ == 8
        probe = baselines.Linear(*fit_dense_probe(train, val))
        return np.array([(classifier.predict(others) == truth).mean() for classifier in (model, probe)])

    on_a_sample = accuracies()
    monkeypatch.setattr(sampling, "_LEAST_ROWS", len(labels))
    assert (on_a_sample >= accuracies() - 0.01).all()


def test_a_copy_of_a_dataset_has_its_own_splits():
    items = [Item(name, "a", name, "train", name) for name in "ba"]
    dataset = Dataset(images=items, skipped=[])
    dataset.split("train").clear()
    assert dataset.split("train") == items[::-1] and dataset == Dataset(images=items, skipped=[])
    assert dataset.model_copy(update={"images": items[:1]}).split("train") == items[:1]


def test_a_few_new_embeddings_are_read_where_they_wait_and_go_in_with_the_next_change(tmp_path, monkeypatch):
    monkeypatch.setattr("cbmflow.stores.duckdb._QUICKLY_COPIED", 0)
    (workspace := Workspace(tmp_path)).pending.mkdir(parents=True)
    database, vectors = Database(workspace), np.random.default_rng(0).normal(size=(3003, 64)).astype(np.float32)
    hashes = [str(n) for n in range(len(vectors))]
    (workspace.pending / "many.parquet").write_bytes(shard_bytes("one", hashes[:3000], vectors[:3000]))
    database.load_shards_if_worthwhile()
    assert not any(workspace.pending.iterdir())

    stamp = files.stamp(workspace.store)
    (workspace.pending / "few.parquet").write_bytes(shard_bytes("one", hashes[3000:], vectors[3000:]))
    (workspace.pending / "other.parquet").write_bytes(shard_bytes("other", ["7"], vectors[:1, :8]))
    (workspace.pending / "cut-short.parquet").touch()
    database.load_shards_if_worthwhile()
    assert files.stamp(workspace.store) == stamp
    for _ in range(2):
        rows = [3001, 7, 3001, 2999, 7]
        assert np.array_equal(database.embeddings("one", [hashes[row] for row in rows]), vectors[rows])
        assert database.missing("one", ["new", "3002", "5", "new"]) == ["new"]
        assert database.has_any("other") and not database.has_any("third")
        assert database.unneeded(hashes[:3001], None) == (2, 512) and database.unneeded(hashes, ["one"]) == (1, 32)
        with pytest.raises(CbmflowError, match="removed"):
            database.embeddings("other", ["7", "8"])
        database.forget_once("a change", lambda _: False)
        assert not any(workspace.pending.iterdir())


def test_the_index_finds_the_near_duplicates_that_comparing_all_does(monkeypatch):
    stored = np.load(needs.shared("cifar100-embeddings/train.npz"))["codes"][:12_000]
    features, rng = stored * np.load(needs.shared("cifar100-embeddings/rest.npz"))["scale"], np.random.default_rng(0)
    originals = features[::12]  # not the first rows, which are the easiest to find in a graph
    copies = originals + 0.25 * features.std(axis=0) * rng.normal(size=(1000, features.shape[1]))
    features = np.concatenate([features, copies]).astype(np.float32)

    def search():
        rows = similar.SimilarRows(features)
        for some in np.split(np.arange(12_000), [11_000]):
            rows.add(some)
            found = rows.nearest(np.arange(12_000, 13_000), 8)
        return found

    nearest, cosines = search()
    assert np.array_equal(search()[0], nearest)
    monkeypatch.setattr(similar, "EXACT_UP_TO", 12_000)
    truly, true_cosines = search()
    near = true_cosines[:, 0] >= 0.96
    assert near.sum() > 500 and (nearest[near, 0] == truly[near, 0]).mean() >= 0.99
    assert np.median(cosines[:, 1]) == pytest.approx(np.median(true_cosines[:, 1]), abs=0.02)

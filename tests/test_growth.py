"""What is done in another way for many images gives what the plain way gives."""

import base64
import json

import needs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbmflow import files
from cbmflow.audit import similar
from cbmflow.cli.common import _json_pieces
from cbmflow.data.dataset import Dataset, Item
from cbmflow.data.ledger import Ledger, LedgerEntry
from cbmflow.errors import CbmflowError, UserError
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
    copies = features[:1000] + 0.25 * features.std(axis=0) * rng.normal(size=(1000, features.shape[1]))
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

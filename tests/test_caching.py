import os
import shutil

import duckdb
import numpy as np
import pytest
from conftest import Cli, shell
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_llm import completion, failure

from cbmflow.data.sample import SIGNS, draw_scene
from cbmflow.errors import CbmflowError
from cbmflow.runtime import cache
from cbmflow.tasks import embed

RECORDING = ["audit", "version", "gate", "changes", "report", "register", "publish"]
values = st.recursive(
    st.none() | st.integers() | st.text(), lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=5
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(values, values)
def test_a_key_depends_on_the_step_and_its_inputs_alone(a, b):
    key = cache.cache_key("head", {"run": "here", "x": a, "y": b})
    assert key == cache.cache_key("head", {"y": b, "x": a, "run": "there"})
    assert key != cache.cache_key("layer", {"x": a, "y": b})
    assert (key == cache.cache_key("head", {"x": b, "y": a})) == (a == b)


def test_a_rerun_computes_and_registers_nothing(cached):
    outcome = cached.run()
    assert (outcome["computed"], outcome["embedded"], outcome["version"]) == ({}, 0, 1)
    assert not outcome["registered"] and not outcome["promoted"]
    assert shell("git", "rev-list", "--count", "HEAD", cwd=cached.root) == "1\n"


def test_new_code_reruns_the_steps_but_embeds_and_registers_nothing(cached, monkeypatch):
    monkeypatch.setattr(cache, "code_version", lambda: "next release")
    outcome = cached.run()
    assert {"filter-text", "layer", "head", "audit"} <= set(outcome["computed"])
    assert (outcome["embedded"], outcome["version"]) == (0, 1)


def test_changing_nec_reruns_the_head_and_what_follows(cached, first):
    before = sorted(first.root.rglob("*"))
    outcome = cached.run(head__nec=2)
    assert list(outcome["computed"]) == ["head", "predict", *RECORDING]
    assert (outcome["nec"], outcome["version"], outcome["promoted"], outcome["champion"]) == (2, 2, False, 1)
    assert len(cached("predict", cached.photos / "stop sign" / "001.jpg", "--model", "challenger")) == 1
    assert sorted(first.root.rglob("*")) == before  # a copied workspace writes nothing to its old place

    back = cached.run(head__nec=3)
    assert (back["version"], back["registered"]) == (1, False)
    assert cached.read("metrics.json")["nec"] == 3
    assert shell("dvc", "data", "status", "--json", cwd=cached.root).strip() == "{}"


def test_editing_a_concept_embeds_no_image(cached):
    path = cached.root / "concepts.txt"
    path.write_text(path.read_text().replace("a metal pole", "a grey post"))
    outcome = cached.run()
    assert (outcome["embedded"], outcome["version"]) == (0, 2)
    assert not {"ingest", "embed", "probe"} & set(outcome["computed"])
    assert "a grey post" in [row["concept"] for row in cached("concepts")]
    assert "a grey post" not in [row["concept"] for row in cached("concepts", "--model", "1")]


def test_new_bytes_under_the_same_name_size_and_time_embed_that_image(trained, first):
    path = trained.photos / "stop sign" / "001.jpg"
    stat = path.stat()
    draw_scene(SIGNS["stop sign"], np.random.default_rng(7)).save(path, quality=30)
    os.truncate(path, stat.st_size)  # pads it with zeros
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    outcome = trained.run()
    assert (outcome["embedded"], outcome["version"]) == (1, 2)
    assert outcome["data_version"] != first.outcome["data_version"]


def test_the_test_split_decides_nothing(cached, first):
    for n, item in enumerate(cached.read("snapshot/manifest.json")["images"]):
        if item["split"] == "test":
            draw_scene(SIGNS["warning sign"], np.random.default_rng(n)).save(cached.photos / item["path"])
    outcome = cached.run()
    assert list(outcome["computed"]) == ["ingest", "embed", "predict", "data-checks", *RECORDING]
    assert outcome["accuracy"] < 0.5
    assert cached.read("reports/v2/audit.json")["model_id"] == first.read("reports/v1/audit.json")["model_id"]


@pytest.mark.parametrize(
    ("pattern", "computed"),
    [
        (".cbmflow/cache/files/*-layer.safetensors", ["layer"]),
        ("reports/v1/audit.html", ["publish"]),
        ("concepts/raw.json", ["version"]),
        (".dvc/cache/files/md5/*/*.dir", ["version"]),
        ("snapshot/images/*/*", ["ingest"]),
    ],
)
def test_a_deleted_file_is_rebuilt(cached, pattern, computed):
    path = next(cached.root.glob(pattern))
    before = path.read_bytes()
    path.unlink()
    outcome = cached.run()
    assert (list(outcome["computed"]), outcome["version"]) == (computed, 1)
    assert path.read_bytes() == before


def test_damaged_cache_files_are_rebuilt(cached):
    next(cached.root.glob(".cbmflow/cache/files/*-model/model.json")).write_text("{")
    for record in cached.root.glob(".cbmflow/cache/results/probe-*"):
        record.write_text('{"metadata":')
    outcome = cached.run()
    assert (list(outcome["computed"]), outcome["version"]) == (["head", "probe"], 1)


def test_a_deleted_ledger_is_restored_not_drawn_again(trained, first):
    (trained.root / "ledger.json").unlink()
    trained.run(seed=5)
    assert trained.read("ledger.json") == first.read("ledger.json")


def test_a_crash_keeps_finished_shards(trained, monkeypatch):
    store = trained.root / ".cbmflow" / "store.duckdb"
    store.unlink()
    monkeypatch.setattr(embed, "SHARD_SECONDS", 0)
    real, calls = embed.shard_bytes, []

    def crash_on_the_second(*arguments):
        calls.append(len(arguments[1]))
        if len(calls) == 2:
            raise CbmflowError("crash")
        return real(*arguments)

    monkeypatch.setattr(embed, "shard_bytes", crash_on_the_second)
    if trained.invoke("run").exit_code == 0:
        pytest.skip("one batch holds all the images on this device")
    outcome = trained.run()
    assert (outcome["embedded"], outcome["version"]) == (50 - calls[0], 1)
    with duckdb.connect(store, read_only=True) as connection:
        assert connection.sql("SELECT count(*) FROM embeddings JOIN images USING (sha256)").fetchall() == [(50,)]


def test_an_llm_is_asked_each_question_once(trained, llm_server):
    works = llm_server.script
    llm_server.script = lambda question: failure(503) if "warning" in question.rpartition(". ")[2] else works(question)
    outage = trained.invoke(
        "run", "--set=concepts.file=null", "--set=llm.retries=0", "--set=concepts.domain=road signs"
    )
    assert outage.exit_code == 1 and "answers so far are kept" in outage.stderr

    llm_server.requests.clear()
    llm_server.script = lambda question: completion("") if "markings" in question else works(question)
    trained.run()
    assert llm_server.questions and all(q.startswith("The images show road signs.") for q in llm_server.questions)
    assert all("warning sign" in question.rpartition(". ")[2] for question in llm_server.questions)

    llm_server.requests.clear()
    (trained.photos / "stop sign").rename(trained.photos / "halt_sign")
    assert trained.run()["embedded"] == 0
    assert len(llm_server.requests) == 8  # three kinds twice, and another try at the two empty replies
    assert all("halt sign" in question.rpartition(". ")[2] for question in llm_server.questions)
    assert ".jpg" not in str(llm_server.requests) and str(trained.root) not in str(llm_server.requests)
    assert not [p for p in trained.root.rglob("*") if p.is_file() and llm_server.key.encode() in p.read_bytes()]


def test_a_new_class_is_asked_about_again_once_a_silent_llm_is_mended(trained, llm_server):
    trained.run(concepts__file="null")
    (trained.photos / "stop sign").rename(trained.photos / "halt sign")
    llm_server.script = lambda _: completion("")
    assert "no concept for 'halt sign'" in trained.invoke("run").stderr
    llm_server.script = lambda _: completion("white letters")
    trained.run()
    assert "white letters" in [row["concept"] for row in trained("concepts")]


@pytest.mark.long
def test_dvc_repro_does_what_run_does(trained, tmp_path):
    other = Cli(shutil.copytree(trained.root, tmp_path / "other"), trained.env)
    for cli in (trained, other):
        params = cli.root / "params.yaml"
        params.write_text(params.read_text().replace("nec: 3", "nec: 2"))
    trained.run()
    shell("dvc", "repro", cwd=other.root, env=other.env)
    assert (other.root / "dvc.lock").read_text() == (trained.root / "dvc.lock").read_text()
    assert shell("git", "status", "--porcelain", "-uno", cwd=other.root) == ""
    assert other.read("reports/v2/audit.json") == trained.read("reports/v2/audit.json")

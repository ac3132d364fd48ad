"""The command from a built wheel, in a process of its own, with its own Prefect server and the embedded LLM."""

import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import sysconfig
import time
import venv
from contextlib import closing

import httpx
import pytest
from conftest import CHECKOUT, Cli, shell

from cbmflow import hub
from cbmflow.concepts.llm.embedded import DEFAULT_MODEL
from cbmflow.data.sample import draw_sample

# Loaded by every Python process of the run: stops and records any use of the network beyond loopback.
GUARD = """
import os, sys

def guard(event, args):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    with open(os.environ["NETWORK_LOG"], "a") as log:
        print(host, file=log)
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise OSError("not loopback")

sys.addaudithook(guard)
"""


@pytest.fixture
def installed(tmp_path):
    """The command in a new venv that borrows this one's dependencies."""
    source, home = tmp_path / "source", tmp_path / "venv"
    source.mkdir()
    for name in ("src", "flows", "tasks", "pyproject.toml", "README.md", "LICENSE"):
        (shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy)(CHECKOUT / name, source / name)
    for stale in source.rglob("*.egg-info"):
        shutil.rmtree(stale)
    shell("pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", source, cwd=tmp_path)
    shutil.rmtree(source)
    venv.create(home)
    shell("pip", "--python", home / "bin" / "python", "install", "--no-deps", *tmp_path.glob("*.whl"), cwd=tmp_path)
    (packages,) = home.glob("lib/*/site-packages")
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"cbmflow"}
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return home / "bin" / "cbmflow"


@pytest.mark.long(seconds=270)
def test_a_run_on_defaults_stays_on_this_machine(tmp_path, first, installed):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for loader in (AutoTokenizer, AutoModelForCausalLM):  # `first` has fetched the other models
        hub.pretrained(loader.from_pretrained, DEFAULT_MODEL)
    (tmp_path / "guard").mkdir()
    (tmp_path / "guard" / "sitecustomize.py").write_text(GUARD)
    env = {"PYTHONPATH": str(tmp_path / "guard"), "NETWORK_LOG": str(tmp_path / "hosts")}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}  # a user whom git does not know
    shorter = "--set=audit.examples=1", "--set=audit.lime_samples=64", "--set=concepts.samples=1"
    outcome = json.loads(shell(installed, "run", "-w", "ws", "--json", *shorter, cwd=tmp_path, env=env))

    assert outcome["synthetic"] and outcome["promoted"] and outcome["accuracy"] >= 0.9
    assert outcome["nec"] <= 2.5 and outcome["domain"] == "road signs"
    assert outcome["evidence_share"]["supported"] > 0.3 and outcome["evidence_share"]["unsupported"] == 0
    page = (tmp_path / outcome["report"]).read_text()
    assert "Synthetic" in page and page.count("data:image/jpeg") >= 4
    assert not [finding for finding in outcome["findings"] if finding["kind"] in ("shortcut", "split_leak")]
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))

    summary = shell(installed, "run", cwd=tmp_path / "ws", env=env)  # it ends before Prefect starts
    (tmp_path / "ws" / ".cbmflow" / "cache" / "last-run.json").unlink()
    assert shell(installed, "run", cwd=tmp_path / "ws", env=env) == summary
    assert "Nothing new to register" in summary and outcome["report"] in summary and "cbmflow predict" in summary
    assert set((tmp_path / "hosts").read_text().split()) <= {"127.0.0.1", "::1"}
    assert "127.0.0.1" in (tmp_path / "hosts").read_text()
    with closing(sqlite3.connect(tmp_path / "ws" / ".cbmflow" / "prefect" / "prefect.db")) as history:
        states = history.execute(
            "SELECT state_name FROM task_run WHERE name LIKE 'publish%' ORDER BY created"
        ).fetchall()
    assert states == [("Completed",), ("Cached",)]

    cli = Cli(tmp_path / "ws", first.env)
    draw_sample(cli.photos, per_class=3, seed=1)
    for path in list(cli.photos.glob("*/*")):  # under the sample's names they would count as overwritten
        path.rename(path.with_stem(f"own-{path.stem}"))
    own = cli("run", cli.photos, "--set=audit.examples=0", "--set=audit.controls=false")
    assert (own["version"], own["champion"]) == (2, 2)
    assert "names no data.path" in cli.refusal("run", "--set=data.path=null")


def test_the_server_wants_a_password_and_dies_with_its_parent(tmp_path, prefect_env):
    assert httpx.post(f"{prefect_env['PREFECT_API_URL']}/flows/count").status_code == 401
    script = (
        "import pathlib, time; from cbmflow.runtime.prefect_server import EmbeddedServer;"
        "server = EmbeddedServer(pathlib.Path('home')); print(server.url, flush=True); time.sleep(100)"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as parent:
        address = "127.0.0.1", httpx.URL(parent.stdout.readline().strip()).port
        socket.create_connection(address).close()
        parent.kill()
    with pytest.raises(ConnectionError):
        for _ in range(100):
            socket.create_connection(address).close()
            time.sleep(0.1)

import copy
import ctypes
import gc
import io
import json
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import torch
from click.testing import CliRunner
from scripted_llm import ScriptedLlm

from cbmflow.cli import main
from cbmflow.data.ledger import Ledger
from cbmflow.data.sample import SIGNS, draw_sample, draw_scene
from cbmflow.encoders.embedder import Embedder
from cbmflow.files import digest, sha256, write_pieces
from cbmflow.runtime.prefect_server import EmbeddedServer

# The tests must not reach a service that the developer has set up.
for _name in list(os.environ):
    if _name.startswith(("OPENAI_", "PREFECT_API_", "MLFLOW_TRACKING_", "MLFLOW_REGISTRY_", "CBMFLOW_")):
        del os.environ[_name]
os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
# A shell starts a background job with Ctrl-C ignored, and the servers that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

BIN = Path(sys.executable).parent
CHECKOUT = Path(__file__).parents[1]
CLIP = "open_clip:ViT-B-32/openai"
QUICK_MODELS = [f"backbone.model={CLIP}", f"teacher.model={CLIP}"]
"""Four times as fast as the default."""
PLAIN_METHOD = [
    "backbone.view=crop",
    "head.rules=free",
    "teacher.second=none",
    "teacher.contrast=false",
    "teacher.template={}",
    "concepts.patterns=false",
    "unknown.share=0",
    "audit.backgrounds=false",
]
"""It keeps every concept that a test lists. The fixture `sensible` has the default method."""
CONCEPTS = [
    "a red octagon",
    "a red circle with a white bar",
    "a blue circle",
    "a yellow diamond",
    "an upside-down triangle",
    "a white arrow",
    "an exclamation mark",
    "white capital letters",
    "a metal pole",
    "a plate of spaghetti",
    "a sleeping cat",
    "Stop signs",
]


def length(item):
    """Roughly the seconds that a long test takes."""
    mark = item.get_closest_marker("long")
    return mark.kwargs.get("seconds", 75) if mark else 0


def pytest_collection_modifyitems(items):
    """The longest come first among the long, so that both workers end together."""
    items.sort(key=lambda item: (length(item) > 0, -length(item)))


LOADED_CLIPS, LOADED_ENCODERS = {}, {}


def give_memory_back():
    """Two workers that kept every model would leave no room for the embedded LLM."""
    from cbmflow.encoders import image

    for models in (image._encoders, image._parts, LOADED_CLIPS, LOADED_ENCODERS):
        models.clear()
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def pytest_runtest_setup(item):
    if psutil.Process().memory_info().rss > (4e9 if length(item) else 6e9):
        give_memory_back()
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


def embed_each_view_once(encoder, views, embed=Embedder.embed, known={}):  # noqa: B006
    """Many tests add the same drawings. `predict`, `rebuild` and other processes still embed everything."""
    keys = [(encoder.spec.fingerprint, encoder.runtime().precision, sha256(view.tobytes())) for view in views]
    if new := {key: view for key, view in zip(keys, views, strict=True) if key not in known}:
        known |= zip(new, embed(encoder, list(new.values())), strict=True)
    return np.stack([known[key] for key in keys])


class Cli:
    """Runs commands in this process, which saves each the seconds of importing."""

    def __init__(self, root, env):
        self.root = root
        self.env = env
        self.photos = root / "photos"

    def invoke(self, *arguments):
        command, *rest = map(str, arguments)
        with pytest.MonkeyPatch.context() as patch:
            if command in ("run", "edit", "audit"):
                patch.setattr(Embedder, "embed", embed_each_view_once)
            return CliRunner().invoke(
                main, [command, "-w", str(self.root), *rest], env=self.env, catch_exceptions=False
            )

    def __call__(self, *arguments):
        result = self.invoke(*arguments, "--json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    def run(self, **settings):
        return self("run", *(f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()))

    def refusal(self, *arguments):
        result = self.invoke(*arguments)
        assert result.exit_code == 2, result.output
        assert result.stdout == ""
        assert result.stderr.count("Error:") == 1 and "Traceback" not in result.stderr
        return result.stderr.partition("Error:")[2]

    def read(self, path):
        return json.loads((self.root / path).read_bytes())


def saved(image, kind="PNG", **options):
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def zipped(members, **options):
    """`members` has the content of each name."""
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", **options) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return out.getvalue()


def contents(folder, prefix=""):
    return {f"{prefix}{path.relative_to(folder)}": path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_again(ledger):
    with tempfile.TemporaryDirectory() as folder:
        write_pieces(path := Path(folder, "ledger.json"), ledger.pieces())
        return Ledger.read(path)


def add_images(photos, per_class, seed=100):
    rng = np.random.default_rng(seed)
    for label, sign in SIGNS.items():
        for n in range(per_class):
            draw_scene(sign, rng).save(photos / label / f"added-{seed}-{n}.jpg")


def until(condition, seconds=240):
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return value


@contextmanager
def background(program, *arguments, env=None):
    """A process in a group of its own, which is gone after the block. Its errors go to pytest's capture."""
    process = subprocess.Popen(
        list(map(str, [BIN / program, *arguments])),
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def ready(process):
    """The JSON that a long-running command prints once it is ready."""
    text = ""
    while not text.endswith("\n}\n"):
        text += (line := process.stdout.readline())
        assert line, text
    return json.loads(text)


def family(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def listening_on(processes):
    connections = [connection for process in processes for connection in process.net_connections()]
    return {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}


def are_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, processes))


def shell(*command, cwd, env=None):
    env = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **(env or {})}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def serving(program, *arguments, cwd, env):
    """Run a server on loopback for the length of the block, and give its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [BIN / program, *arguments, "--host", "127.0.0.1", "--port", str(port)]
    with (cwd / "server.log").open("w") as log:
        server = subprocess.Popen(command, cwd=cwd, env={**os.environ, **env}, stdout=log, stderr=log)
    try:
        for _ in range(600):
            assert server.poll() is None, (cwd / "server.log").read_text()
            with suppress(httpx.TransportError):
                if httpx.get(f"http://127.0.0.1:{port}/health").is_success:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


def remembering(function):
    known = {}

    def remembered(*arguments):
        if (key := digest(arguments)) not in known:
            known[key] = function(*arguments)
        return known[key].copy()

    return remembered


def clip_loaded_once(load):
    """Each caller gets its own top module, as embedding text shortens that one's tensors."""
    known = LOADED_CLIPS

    def loaded(spec):
        clip, transform = known[spec.sha256] = known.get(spec.sha256) or load(spec)
        clip = copy.copy(clip)
        clip._parameters, clip._buffers = dict(clip._parameters), dict(clip._buffers)
        return clip, transform

    return loaded


def encoder_loaded_once(spec):
    from cbmflow.encoders import image

    if spec.fingerprint not in LOADED_ENCODERS:
        LOADED_ENCODERS[spec.fingerprint] = image.Encoder(spec, image._shared_parts(spec))
    return LOADED_ENCODERS[spec.fingerprint]


@pytest.fixture(scope="session")
def loaded_once():
    """Loading the real models is most of what a command costs here, and most runs embed the same few texts."""
    from cbmflow.encoders import text

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cbmflow.model.Encoder", encoder_loaded_once)
        patch.setattr(text, "load_clip", clip_loaded_once(text.load_clip))
        for name in ("clip_embeddings", "sentence_embeddings"):
            patch.setattr(text, name, remembering(getattr(text, name)))
        yield


@pytest.fixture(scope="session")
def prefect_home(tmp_path_factory):
    return tmp_path_factory.mktemp("prefect")


@pytest.fixture(scope="session")
def prefect_env(tmp_path_factory, prefect_home):
    """One real Prefect server for the tests that are not about starting one."""
    server = EmbeddedServer(prefect_home)
    try:
        server.wait()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect-client")))
            from prefect.settings import PREFECT_API_AUTH_STRING, temporary_settings
        with temporary_settings({PREFECT_API_AUTH_STRING: server.auth}):
            yield {"PREFECT_API_URL": server.url, "PREFECT_API_AUTH_STRING": server.auth}
    finally:
        server.stop()


@pytest.fixture(scope="session")
def first(tmp_path_factory, prefect_env, loaded_once):
    """A workspace after its first run, with that run's `outcome`. Tests do not change it."""
    cli = Cli(tmp_path_factory.mktemp("first") / "work spacé", prefect_env)
    draw_sample(cli.photos, per_class=10)
    (cli.photos / "stop sign" / "<b>broken.jpg").write_bytes((cli.photos / "stop sign" / "000.jpg").read_bytes()[:900])
    (cli.root / "concepts.txt").write_text("\n".join(CONCEPTS))
    settings = [
        *QUICK_MODELS,
        *PLAIN_METHOD,
        "concepts.file=concepts.txt",
        "head.nec=3",
        "audit.examples=0",
        "audit.outlined=0",
        "audit.controls=false",
    ]
    cli.outcome = cli("run", cli.photos, *(f"--set={setting}" for setting in settings))
    return cli


@pytest.fixture(scope="session")
def sensible(tmp_path_factory, prefect_env, loaded_once):
    """As `first`, with the default models and method."""
    cli = Cli(tmp_path_factory.mktemp("sensible") / "workspace", prefect_env)
    draw_sample(cli.photos, per_class=14)
    (cli.root / "concepts.txt").write_text("\n".join([*CONCEPTS, "a tranquil pond"]))
    settings = ["concepts.file=concepts.txt", "audit.examples=0", "audit.outlined=2", "audit.controls=false"]
    cli.outcome = cli("run", cli.photos, *(f"--set={setting}" for setting in settings))
    return cli


@pytest.fixture
def trained(first, tmp_path):
    """A copy of that workspace."""
    return Cli(Path(shutil.copytree(first.root, tmp_path / "copy")), dict(first.env))


@pytest.fixture
def cached(trained):
    """The copy after a run, so that its next one would compute nothing."""
    assert list(trained.run()["computed"]) == ["ingest"]  # the copied photos are new files
    return trained


@pytest.fixture
def in_an_empty_folder(tmp_path, monkeypatch):
    """Which also takes the pages that a command writes when it has no workspace."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / ".tmp"))


@pytest.fixture
def llm_server(monkeypatch):
    with ScriptedLlm() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", server.key)
        yield server


@contextmanager
def on_loopback(handler):
    """An HTTP server with its `url`, for the length of the block."""
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    with HTTPServer(("127.0.0.1", 0), quiet) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def file_server():
    """Answers every GET with its `content`, `headers` and `status`, and collects the `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append((self.path, self.headers["Authorization"]))
            self.send_response(server.status)
            for name, value in ({"Content-Length": len(server.content)} | server.headers).items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(server.content)

    with on_loopback(Handler) as server:
        server.content, server.headers, server.status, server.requests = b"", {}, 200, []
        yield server


@pytest.fixture
def webhook(monkeypatch):
    """Collects `messages`, and answers with `status`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.status)
            self.end_headers()

    with on_loopback(Handler) as server:
        server.messages, server.status, server.secret = [], 200, "hook-7c1e9b"
        monkeypatch.setenv("CBMFLOW_WEBHOOK_URL", f"{server.url}/{server.secret}")
        monkeypatch.setattr("cbmflow.runtime.webhook._PAUSES", (0, 0))
        yield server

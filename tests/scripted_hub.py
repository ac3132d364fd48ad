"""A Hugging Face hub on loopback whose faults a test scripts, and the calls that a process makes against it."""

import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

COMMIT = "c" * 40


class ScriptedHub(ThreadingHTTPServer):
    """Every repository has the files of `folder`. `fault` befalls the requests whose path holds `faulty`."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folder, self.fault, self.faulty, self.requests = folder, None, "", []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        fault = self.server.fault if self.server.faulty in self.path else None
        name = self.path.rpartition("/")[2].removeprefix("open_clip_")
        file = self.server.folder / name
        if fault == "hang up":
            return
        if isinstance(fault, tuple):
            self.answer(*fault)
        elif "/resolve/" not in self.path or not file.is_file():
            self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        else:
            data = file.read_bytes()
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest(), "Content-Length": len(data)}
            self.answer(200, headers, data[: len(data) // 2] if fault == "cut" else data)

    do_HEAD = do_GET

    def answer(self, status, headers, data=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def use(url, home, token):
    """The hub's library reads these when it is imported, so they are for a new process."""
    os.environ.update(HF_ENDPOINT=url, HF_HOME=home, HF_TOKEN=token, HF_HUB_DISABLE_XET="1", HF_HUB_OFFLINE="0")


def load(what, cache, offline=False, full_disk=False):
    """Load a model as a run does, with no pause between the library's tries."""
    from huggingface_hub import constants, file_download
    from huggingface_hub.utils import _http

    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(cache), offline
    download = file_download.http_get

    def to_a_full_disk(url, file, **options):
        with Path("/dev/full").open("wb", buffering=0) as full:
            download(url, full, **options)

    hurried = SimpleNamespace(**vars(_http.time) | {"sleep": lambda _: None})
    with (
        patch.object(_http, "time", hurried),
        patch.object(file_download, "time", hurried),
        patch.object(file_download, "http_get", to_a_full_disk if full_disk else download),
    ):
        return _load(what)


def _load(what):
    from cbmflow.concepts.llm.embedded import EmbeddedLlm
    from cbmflow.concepts.llm.questions import questions
    from cbmflow.encoders import libraries, spec, text

    match what:
        case "backbone":
            return spec.resolve("timm:resnet18.a1_in1k", "backbone.model").sha256
        case "teacher":
            return spec.resolve("open_clip:ViT-B-32/openai", "teacher.model").sha256
        case "teacher's tokenizer":
            teacher = spec.EncoderSpec("", "open_clip", "ViT-B-16-SigLIP", "", "", "", "", {})
            return text.clip_tokenizer(teacher)(["petals"]).tolist()
        case "sentences":
            return text.sentence_embeddings(["white petals"]).tolist()
        case "llm":
            return [reply.text for _, reply in EmbeddedLlm(None).answer(questions(["daisy"], 1, None, 0)[:1])]
        case "hf":
            return libraries.OPENERS["hf"]("some/network", Path("/"), True).source

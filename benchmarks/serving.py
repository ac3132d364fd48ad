"""`cbmflow serve`: its rate for 1 and 16 clients, and its peak memory under 48-megapixel PNGs. Linux only."""

import base64
import io
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from statistics import median

import httpx
import numpy as np
from common import flower_photos, sixteen_bits, timed
from PIL import Image

from cbmflow import files
from cbmflow.encoders.image import Encoder
from cbmflow.encoders.spec import EncoderSpec, resolve
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.model_folder import folder_files

LOADS = {"one request of one image": (1, 1), "eight requests at once": (8, 1), "one request of four images": (1, 4)}


def write_model(folder: Path, backbone: EncoderSpec) -> None:
    """The backbone under an untrained bottleneck, as its answers do not matter here."""
    arrays = {"centre": np.zeros(512), "projection": np.eye(2, 512), "coef": np.eye(2), "intercept": np.zeros(2)}
    bottleneck = Bottleneck(["one", "other"], ["first", "second"], arrays)
    for name, data in folder_files(backbone, bottleneck).items():
        files.write(folder / name, data)


def gigabytes(server: subprocess.Popen, field: str) -> float:
    return int(Path(f"/proc/{server.pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 2**20


def measure_rates(client: httpx.Client, backbone: EncoderSpec) -> None:
    """The clients share the server's cores."""
    photos, encoder = [photo for files in flower_photos().values() for photo in files][::7], Encoder(backbone)
    bodies = [json.dumps({"inputs": [base64.b64encode(photo).decode()]}) for photo in photos]

    def ask(body: str) -> None:
        client.post("/invocations", content=body, headers={"Content-Type": "application/json"}).raise_for_status()

    list(encoder.embed_all(photos[:32]))
    embedded = len(photos) / timed(list, encoder.embed_all(photos))[0]
    print(f"embedding alone: {embedded:.1f} images a second")
    for clients in (1, 16):
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(ask, bodies[:32]))
            rate = len(bodies) / timed(lambda: list(pool.map(ask, bodies)))[0]
        print(f"{clients} client(s): {rate:.1f} a second, {rate / embedded:.0%} of that")


def measure(server: subprocess.Popen, client: httpx.Client) -> None:
    Image.linear_gradient("L").resize((8000, 6000)).convert("RGB").save(png := io.BytesIO(), "PNG")
    image = base64.b64encode(png.getvalue()).decode()
    kept = median(timed(client.get, "/ping")[0] for _ in range(50))
    new = median(timed(client.get, "/ping", headers={"Connection": "close"})[0] for _ in range(50))
    print(f"/ping: {1000 * kept:.1f} ms on a kept connection, {1000 * new:.1f} ms on a new one")
    print(f"at rest: {gigabytes(server, 'VmRSS'):.2f} GB")
    for name, (requests, images) in LOADS.items():
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # forgets the peak so far
        with ThreadPoolExecutor(requests) as pool:
            body = {"inputs": [image] * images}
            sent = [pool.submit(client.post, "/invocations", json=body) for _ in range(requests)]
            pings = []
            while not all(request.done() for request in sent):
                pings.append(timed(client.get, "/ping")[0])
                wait(sent, timeout=0.1)
        for request in sent:
            request.result().raise_for_status()
        print(f"{name}: a peak of {gigabytes(server, 'VmHWM'):.2f} GB; the slowest /ping {1000 * max(pings):.0f} ms")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        backbone = replace(resolve("open_clip:ViT-B-32/openai", "backbone.model"), precision=sixteen_bits())
        write_model(Path(folder), backbone)
        command = [sys.executable, "-m", "cbmflow", "serve", "--model", folder, "--port", "0", "--json"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = json.loads("".join(takewhile(lambda line: line != "}\n", server.stdout)) + "}")["url"]
                with httpx.Client(base_url=url.removesuffix("/invocations"), timeout=600, trust_env=False) as client:
                    measure_rates(client, backbone)
                    measure(server, client)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()

"""How soon the review page shows its next grid, in Chromium, with 50,000 training images.

The server and the page are the real ones. The version is a stand-in with random features and 500 concepts, 100 of which
have 96 answers. Its images are the flower photos, enlarged to 12 megapixels and used over and over.

python benchmarks/review.py DATA
"""

import io
import shutil
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import uvicorn
from common import flower_photos, timed
from PIL import Image
from playwright.sync_api import sync_playwright

from cbmflow.concepts.filters import Fate
from cbmflow.concepts.pool import Pool
from cbmflow.data.dataset import Dataset, Item
from cbmflow.files import json_bytes, sha256
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.ports import listen
from cbmflow.review.desk import Desk
from cbmflow.review.server import application
from cbmflow.stores import answer_log
from cbmflow.stores.workspace import Workspace

IMAGES, CLASSES, CONCEPTS, WIDTH, PHOTOS, GRIDS = 50_000, 100, 500, 768, 12, 12
SECONDS_A_GRID = 1.5
NEXT_GRID = """async () => {
    const [started, old] = [performance.now(), document.querySelector(".tile")];
    document.querySelector("#next").click();
    while (old.isConnected) await new Promise(requestAnimationFrame);
    await Promise.all([...document.querySelectorAll(".tile img")].map((image) => image.decode()));
    return performance.now() - started;
}"""


def stand_in(workspace: Workspace) -> SimpleNamespace:
    rng, names = np.random.default_rng(0), [f"concept {j}" for j in range(CONCEPTS)]
    hashes = [sha256(str(n).encode()) for n in range(IMAGES)]
    items = [Item(path=h, label=str(n % CLASSES), sha256=h, split="train", group=h) for n, h in enumerate(hashes)]
    dataset = Dataset(images=items, skipped=[])
    for n, photo in enumerate(flower_photos()["roses"][:PHOTOS]):
        Image.open(io.BytesIO(photo)).resize((4000, 3000)).save(workspace.root / f"{n}.jpg", quality=92)
    for name in names[:100]:
        for _ in range(8):
            answers = {hashes[n]: ("yes", "no")[n % 2] for n in rng.integers(IMAGES, size=12)}
            answer_log.append(workspace, name, answers, {}, "")
    coef = rng.random((CLASSES, CONCEPTS)) < 0.01
    arrays = {"centre": np.zeros(WIDTH), "projection": rng.normal(size=(CONCEPTS, WIDTH)) / WIDTH**0.5, "coef": coef}
    version = SimpleNamespace(
        number=1,
        backbone=None,
        require_images=lambda: dataset,
        bottleneck=Bottleneck(dataset.classes, names, arrays | {"intercept": np.zeros(CLASSES)}, True),
        folder=SimpleNamespace(fates=[Fate(name, ["file"], [], True, None, 0.8, None, None) for name in names]),
    )
    return SimpleNamespace(
        workspace=workspace,
        open=lambda number: version,
        pool_and_lock=lambda version: (json_bytes(Pool(source="", concepts=[])), b""),
        priors=lambda version: None,
        features=lambda spec, some: [(some, rng.standard_normal((len(some), WIDTH), np.float32))],
        locate=lambda digest: workspace.root / f"{int(digest, 16) % PHOTOS}.jpg",
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, listen(0) as listener, sync_playwright() as playwright:
        (workspace := Workspace(Path(scratch))).private.mkdir()
        server = uvicorn.Server(uvicorn.Config(application(Desk(stand_in(workspace), 1, ""), "t"), log_level="warning"))
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}/?token=t")
        print(f"first grid: {timed(page.locator('.tile').first.wait_for)[0]:.2f} s")
        waits = []
        for _ in range(GRIDS):
            page.locator(".picture").first.click()
            page.wait_for_timeout(1000 * SECONDS_A_GRID)
            waits.append(page.evaluate(NEXT_GRID))
        print(f"next grid: median {np.median(waits):.0f} ms, at most {max(waits):.0f} ms")
        server.should_exit = True


if __name__ == "__main__":
    main()

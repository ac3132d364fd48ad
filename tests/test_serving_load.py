"""What keeps the server small and quick under load."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from conftest import saved
from PIL import Image
from test_runtimes import tiny

from cbmflow import ports
from cbmflow.data.budget import PixelBudget
from cbmflow.encoders import embedder


def test_large_images_take_turns_and_a_small_one_never_waits(monkeypatch):
    monkeypatch.setattr(embedder, "_in_flight", budget := PixelBudget(9_000_000))
    encoder, counting, held = tiny(), threading.Lock(), [0]
    crop, large = encoder._crop, saved(Image.new("RGB", (2000, 2000)))

    def counted(picture):
        with counting:
            held.append(held[-1] + 1)
        view = crop(picture)
        with counting:
            held.append(held[-1] - 1)
        return view

    monkeypatch.setattr(encoder, "_crop", counted)
    with ThreadPoolExecutor(8) as pool:
        with budget.room_for(50_000_000):  # more than all of it
            views = [pool.submit(encoder.view, large) for _ in range(7)]
            pool.submit(encoder.view, saved(Image.new("RGB", (64, 64)))).result(timeout=60)
            assert held == [0, 1, 0] and not any(view.done() for view in views)
        assert len({view.result(timeout=60).tobytes() for view in views}) == 1
    assert max(held) <= 2


def test_a_reply_on_a_kept_connection_is_sent_at_once():
    with ports.listen(0) as listener, socket.create_connection(listener.getsockname()), listener.accept()[0] as kept:
        assert kept.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)

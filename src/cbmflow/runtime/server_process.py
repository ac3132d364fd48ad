"""The process of a `LoopbackServer`, given an app factory and a socket. It ends when its standard input closes.

That input closes however the parent ends, so no server is left behind even after ``kill -9``.
"""

import gc
import os
import socket
import sys
import threading
import time

import uvicorn

_GRACE_SECONDS = 3


def main() -> None:
    gc.set_threshold(50_000)  # or collecting slows the imports
    listener = socket.socket(fileno=int(sys.argv[2]))
    server = uvicorn.Server(uvicorn.Config(sys.argv[1], factory=True, log_level="warning"))

    def stop_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        if server.started:
            server.should_exit = True
            time.sleep(_GRACE_SECONDS)
        os._exit(0)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run([listener])
    os._exit(0)


if __name__ == "__main__":
    main()

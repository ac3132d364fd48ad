"""The one way in which a server of ours gets its socket."""

import os
import socket

from cbmflow.errors import UserError


def listen(port: int) -> socket.socket:
    """On loopback. Port 0 stands for any free one."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UserError(f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another.") from None
    # Connections inherit this. Without it, a reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

"""Passes one of the guest's connections to a port on the loopback. QEMU runs this with the connection as its input.

QEMU's end of that connection holds back a small write until the one before it is acknowledged, and Linux delays an
acknowledgement by 40 ms. Through a relay such as socat, each request that has a body would lose that time.
"""

import socket
import sys
import threading
from contextlib import suppress


def pump(source: socket.socket, sink: socket.socket) -> None:
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError):
        while data := source.recv(1 << 16):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)  # Linux clears this again by itself.
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)  # This also ends the pump that goes the other way.


if __name__ == "__main__":
    with suppress(OSError):  # A traceback would be sent to the guest.
        guest, server = socket.socket(fileno=0), socket.create_connection(("127.0.0.1", int(sys.argv[1])))
        threading.Thread(target=pump, args=(server, guest)).start()
        pump(guest, server)

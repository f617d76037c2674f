"""Runs in the guest. It starts udev with a control socket that is ready made, as systemd does on a node.

On a socket of its own making, udev asks for a client's credentials only after it has accepted the connection. A message
that arrives in between has none, so udev hangs up, and `udevadm` fails or has no effect.
"""

import os
import socket

FIRST_PASSED_DESCRIPTOR = 3

if __name__ == "__main__":
    os.mkdir("/run/udev")
    control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
    control.bind("/run/udev/control")
    control.listen()
    os.set_inheritable(os.dup2(control.fileno(), FIRST_PASSED_DESCRIPTOR), True)
    os.execve(
        "/lib/systemd/systemd-udevd",
        ["systemd-udevd", "--daemon", "--resolve-names=never"],
        {**os.environ, "LISTEN_FDS": "1", "LISTEN_PID": str(os.getpid())},
    )

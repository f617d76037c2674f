"""Runs in the guest. It takes shell scripts from a virtio port, runs each at once, and answers in lines of JSON."""

import json
import os
import subprocess
import threading

PORT = os.open("/dev/virtio-ports/shell", os.O_RDWR)
WRITING = threading.Lock()


def serve(number: int, script: str) -> None:
    done = subprocess.run(["/bin/sh", "-ec", script], stdin=subprocess.DEVNULL, capture_output=True)
    output = [stream.decode(errors="replace") for stream in (done.stdout, done.stderr)]
    answer = json.dumps([number, done.returncode, *output]).encode() + b"\n"
    with WRITING:
        while answer:
            answer = answer[os.write(PORT, answer) :]


if __name__ == "__main__":
    os.write(PORT, b"ready\n")
    with open(PORT, "rb") as requests:
        for line in requests:
            threading.Thread(target=serve, args=json.loads(line)).start()

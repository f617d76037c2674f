"""A cleaner that notes each run in FOLDER/runs, and waits for as long as FOLDER/pause exists."""

import os
import sys
import time
from pathlib import Path

folder = Path(sys.argv[1])
entry = Path(os.environ.get("LOCAL_PV_BLKDEVICE") or os.environ["LOCAL_PV_FILESYSTEM"])
with (folder / "runs").open("a") as runs:
    print(entry, file=runs)
while (folder / "pause").exists():
    time.sleep(0.02)
if entry.is_dir():
    (entry / "secret").unlink(missing_ok=True)
else:
    device = os.open(entry, os.O_WRONLY)
    os.pwrite(device, bytes(os.lseek(device, 0, os.SEEK_END)), 0)
    os.fsync(device)

"""The real agent, in which one read of the host waits while a file exists, as on a drive that is spinning up."""

import importlib
import sys
import time
from pathlib import Path

from agent import main

module_name, _, name = sys.argv.pop(1).rpartition(".")
module, stall = importlib.import_module(module_name), Path(sys.argv.pop(1))
original = getattr(module, name)


def slow(*arguments):
    if stall.exists():
        stall.write_text("called")
    while stall.exists():
        time.sleep(0.02)
    return original(*arguments)


setattr(module, name, slow)
main.main()

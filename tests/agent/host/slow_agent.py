"""The real agent, in which some functions are slow, as reads are on a drive that is spinning up.

Each first argument is FUNCTION=SECONDS, or FUNCTION=FILE for one that waits while that file exists.
"""

import importlib
import sys
import time
from pathlib import Path

from agent import main


def slow_down(function, wait):
    module_name, _, name = function.rpartition(".")
    module, stall = importlib.import_module(module_name), Path(wait)
    original = getattr(module, name)

    def slow(*arguments):
        if not stall.is_absolute():
            time.sleep(float(wait))
        if stall.exists():
            stall.write_text("called")
        while stall.exists():
            time.sleep(0.02)
        return original(*arguments)

    setattr(module, name, slow)


while sys.argv[1:] and sys.argv[1].startswith("agent."):
    slow_down(*sys.argv.pop(1).split("=", 1))
main.main()

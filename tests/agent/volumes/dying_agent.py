"""The real agent, which kills itself at the Nth of its effects: just before or after a write to disk or server."""

import itertools
import os
import signal
import sys
from pathlib import Path

from agent import main
from agent.destroy import attempt
from common.kube.transport import Transport

fatal_step, armed = int(sys.argv.pop(1)), Path(sys.argv.pop(1))
steps = itertools.count(1)


def step():
    if armed.exists() and next(steps) == fatal_step:
        os.kill(os.getpid(), signal.SIGKILL)


def bracket(owner, name, counts=lambda *arguments: True):
    original = getattr(owner, name)

    def bracketed(*arguments, **options):
        if not counts(*arguments):
            return original(*arguments, **options)
        step()
        result = original(*arguments, **options)
        step()
        return result

    setattr(owner, name, bracketed)


bracket(os, "replace")  # the ledger's commit
bracket(attempt, "wipe_volume")
bracket(os, "unlink", lambda name, *_: name == "secret")
bracket(Transport, "send", lambda _, method, path, *rest: method != "GET" and "/persistentvolumes" in path)
main.main()

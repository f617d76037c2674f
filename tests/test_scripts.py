"""The demo, and a short soak."""

import os
import re
import signal
import subprocess
from pathlib import Path

from common.kube.api import Api
from common.kube.resources import VOLUMES
from common.kube.transport import Transport
from common.runtime.clock import Clock

HACK = Path(__file__).parent.parent / "hack"


def test_a_short_soak():
    command = [HACK / "soak.sh", "--cycles=100", "--kill-every=20", "--restart-every=50", "--time-limit=4m"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert all(told in output for told in ("100 cycles", "agent kills", "API server restarts", "no leak"))


def test_the_demo_runs_stays_up_when_asked_and_cleans_up(tmp_path):
    env = os.environ | {"TMPDIR": str(tmp_path)}
    command = ["env", "--default-signal=INT", HACK / "demo.sh", "--keep"]  # a background job inherits it ignored
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as demo:
        output = ""
        while "Ctrl-C" not in output:
            line = demo.stdout.readline()
            assert line, output
            output += line
        try:
            api = Api(Transport("test", Clock(), re.search(r"KUBECONFIG=(\S+)", output)[1]), Clock())
            assert len(list(api.items(VOLUMES))) == 2
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0
    assert all(told in output for told in ("local-pv-eb137fb0 Available", "wiped: zeroed", "claim stranded deleted"))
    assert list(tmp_path.iterdir()) == []

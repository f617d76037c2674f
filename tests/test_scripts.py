"""The demo, and a short soak."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from common.kube.api import Api
from common.kube.resources import VOLUMES
from common.kube.transport import Transport
from common.runtime.clock import Clock

pytestmark = pytest.mark.slow

HACK = Path(__file__).parent.parent / "hack"


def test_a_short_soak():
    means = {"kill": 20, "restart": 50, "restore": 40, "replay": 15, "refuse": 15, "alter": 15, "hang": 25}
    flags = [f"--{fault}-every={mean}" for fault, mean in means.items()]
    command = [HACK / "soak.sh", "--cycles=100", "--time-limit=4m", *flags]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    faults = ["agent kills", "API server restarts", "etcd restores", "old manifests applied"]
    faults += [f"writes {fate}" for fate in ("refused", "altered", "hung")]
    assert [told for told in ("100 cycles", "no leak", *faults) if told not in output] == []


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
            assert len(list(api.items(VOLUMES))) == 3
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0
    for told in "local-pv-eb137fb0 Available", "wiped: zeroed", "the data is there", "claim stranded deleted":
        assert told in output
    assert list(tmp_path.iterdir()) == []

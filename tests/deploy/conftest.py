from contextlib import closing

import pytest

from lab.binaries import find
from lab.process import Process
from tests.deploy.chart import Release
from tests.deploy.kubelet import Kubelet
from tests.deploy.workloads import Workloads


@pytest.fixture
def release(plane, cluster):
    release = Release(plane, cluster.namespace)
    yield release
    release.helm("uninstall", release.name, "--ignore-not-found")


@pytest.fixture
def kubelet(release, disks, tmp_path):
    with closing(Kubelet(release, tmp_path)) as kubelet:
        yield kubelet


@pytest.fixture
def workloads(plane, cluster, tmp_path):
    flags = [f"--kubeconfig={plane.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
    scheduler = Process([find("kube-scheduler"), *flags], tmp_path / "scheduler.log")
    yield Workloads(cluster)
    scheduler.kill()

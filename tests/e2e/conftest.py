"""One cluster with real kubelets for the whole run; a namespace, a class and a Helm release for each test."""

from contextlib import closing

import pytest

from lab import images
from lab.cluster import Cluster
from lab.kubelets import KubeletLab
from tests.e2e.installation import Installation
from tests.e2e.tenants import Tenants


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A failure shows the cluster's state and what the test's pods logged."""
    report = yield
    fixtures = getattr(item, "funcargs", {})
    if report.failed and report.when == "call" and {"lab", "unique"} <= fixtures.keys():
        lab, namespace = fixtures["lab"], fixtures["unique"]
        state = lab.kubectl("get", "nodes,pv,pvc,pods,jobs", f"--namespace={namespace}")
        state += lab.kubectl("events", "--types=Warning", f"--namespace={namespace}")
        report.sections.append((f"cluster; more logs are in {lab.folder}", state))
        for log in sorted(lab.folder.glob(f"node*/var/log/pods/{namespace}_*/*/*.log")):
            report.sections.append((log.parts[-3], log.read_text(errors="replace")[-4000:]))
    return report


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Holds the base image and both of the project's."""
    with closing(images.ImageStore(tmp_path_factory.mktemp("images"))) as store:
        store.add_base()
        store.build("Dockerfile.agent", images.AGENT)
        store.build("Dockerfile.cleanup", images.CLEANUP)
        yield store


@pytest.fixture(scope="session")
def running_lab(store, tmp_path_factory):
    archives = [store.archive(name) for name in (images.BASE, images.AGENT, images.CLEANUP)]
    with closing(KubeletLab(tmp_path_factory.mktemp("lab"), archives)) as lab:
        lab.start()
        yield lab


@pytest.fixture
def lab(running_lab):
    """With two ready nodes, whatever an earlier test removed."""
    running_lab.ensure_nodes(2)
    return running_lab


@pytest.fixture
def cluster(lab, unique):
    """In the test's namespace, which is ready for pods."""
    cluster = Cluster(lab.api, unique)
    lab.kubectl("wait", "--for=create", "--timeout=120s", f"--namespace={unique}", "serviceaccount/default")
    yield cluster
    lab.kubectl("delete", "namespace", unique, "--wait=false")


@pytest.fixture
def chart(lab, cluster):
    """Not installed until the test calls `install`."""
    with closing(Installation(lab, cluster.namespace)) as installation:
        yield installation


@pytest.fixture
def tenants(lab, cluster):
    return Tenants(lab, cluster.namespace)

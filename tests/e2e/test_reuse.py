"""A volume goes from pod to pod, and none finds what the last one wrote."""

import pytest

from common.contract import names
from lab.wait import until
from tests.e2e.installation import PATIENCE


@pytest.mark.parametrize(
    ("disk", "mode", "values"),
    [
        pytest.param("mount", "Filesystem", {"privileged": False}, id="mount-unprivileged"),
        pytest.param("device", "Block", {}, id="device"),
        pytest.param("device", "Filesystem", {"useJobForCleaning": True}, id="formatted-device-by-job"),
    ],
)
def test_the_next_pod_finds_the_volume_empty(lab, chart, tenants, disk, mode, values):
    chart.install({"volumeMode": mode}, **values)
    # Only now, so that a mount has to propagate into the running agent.
    node = lab.nodes[0]
    (node.add_filesystem if disk == "mount" else node.add_device)(f"{chart.folder}/disk")
    (first,) = chart.available()

    tenants.arrive("first", mode)
    until(lambda: tenants.finished("first"), "the first pod to finish", PATIENCE)
    lab.kubectl("cordon", node.name)  # a drained node's volumes are still wiped, by a Job too
    try:
        assert tenants.leave("first") == 0
        second = chart.successor(first)
    finally:
        lab.kubectl("uncordon", node.name)
    assert names.WIPED in second.annotations
    if disk == "mount":
        assert node.run("stat", "--format=%u %a", second.path).strip() == "0 755"
    jobs = chart.kubectl("get", "events", "--field-selector=involvedObject.kind=Job,reason=SuccessfulCreate")
    assert (f"cleanup-{first.name}" in jobs) == ("useJobForCleaning" in values)
    assert tenants.visit("second", mode) == 0


def test_ten_pods_queue_for_one_volume(lab, chart, tenants):
    """The scheduler gives up on PreBind after ten minutes and retries a forgotten pod after five. This waits less."""
    chart.install()
    lab.nodes[1].add_filesystem(f"{chart.folder}/disk")
    chart.available()
    waiting = {f"pod-{number}" for number in range(10)}
    for name in waiting:
        tenants.arrive(name)

    while waiting:
        name = until(lambda: next(filter(tenants.finished, waiting), None), f"one of {waiting}", PATIENCE, pause=0.3)
        assert tenants.leave(name) == 0
        waiting.remove(name)

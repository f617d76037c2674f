"""Today's plugin finishes a StatefulSet change that the old release left half done."""

import re
import signal
from contextlib import closing

import pytest

from lab.wait import until
from tests.plugin.interruption import Guillotine
from tests.plugin.sandbox import Sandbox
from tests.plugin.sets import DELETE_CLAIMS, Web

pytestmark = pytest.mark.slow


@pytest.fixture
def sandbox(plane, cluster, tmp_path):
    with closing(Sandbox(plane, cluster, tmp_path)) as sandbox:
        yield sandbox


@pytest.mark.parametrize("last_write", ["DELETE .*/statefulsets/web", "POST .*/web-0/eviction"])
def test_a_half_done_change_is_finished(sandbox, old_release, last_write):
    web = Web(sandbox, **DELETE_CLAIMS)
    until(lambda: all(web.owners(name) == [web.uid] for name in web.claims), "the set to own its claims")
    claims = {name: claim["metadata"]["uid"] for name, claim in web.claims.items()}
    arguments = f"statefulset apply --yes -f {web.write(web.manifest('data', 'logs'))}"

    with closing(Guillotine(sandbox.plane)) as guillotine, closing(web.witness()) as witness:
        kubeconfig = sandbox.plane.write_kubeconfig(
            sandbox.folder / "proxied", namespace=sandbox.name, server=guillotine.url
        )
        old = [*old_release.command("kubectl-localpv"), *arguments.split(), f"--kubeconfig={kubeconfig}"]
        while not any(re.fullmatch(last_write, write) for write in guillotine.writes):
            status, output = guillotine.run(old)
            assert status == -signal.SIGKILL, output
        assert web.saved
        assert sandbox.shell(f"kubectl-localpv {arguments}").ok

    assert (witness.replaced, witness.most_down, witness.claims_deleted) == (["web-0", "web-1"], 1, [])
    assert claims.items() <= {name: claim["metadata"]["uid"] for name, claim in web.claims.items()}.items()
    for name, pod in web.pods.items():
        assert (pod.ready, sorted(pod.claims)) == (True, [f"data-{name}", f"logs-{name}"])
    assert DELETE_CLAIMS.items() <= web.live["spec"].items()
    assert web.saved is None

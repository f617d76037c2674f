"""Today's plugin finishes a StatefulSet change that the old release left half done."""

import re
import signal
from contextlib import closing

import pytest

from lab.wait import until
from tests.plugin.interruption import Guillotine
from tests.plugin.sets import DELETE_CLAIMS, Web
from tests.plugin.site import Site


@pytest.fixture
def site(plane, cluster, tmp_path):
    with closing(Site(plane, cluster, tmp_path)) as site:
        yield site


@pytest.mark.parametrize("last_write", ["DELETE .*/statefulsets/web", "POST .*/web-0/eviction"])
def test_a_half_done_change_is_finished(site, old_release, last_write):
    web = Web(site, **DELETE_CLAIMS)
    until(lambda: all(web.owners(name) == [web.uid] for name in web.claims), "the set to own its claims")
    claims = {name: claim["metadata"]["uid"] for name, claim in web.claims.items()}
    arguments = f"statefulset apply --yes -f {web.write(web.manifest('data', 'logs'))}"

    with closing(Guillotine(site.plane)) as guillotine, closing(web.witness()) as witness:
        kubeconfig = site.plane.write_kubeconfig(site.folder / "proxied", namespace=site.name, server=guillotine.url)
        old = [*old_release.command("kubectl-localpv"), *arguments.split(), f"--kubeconfig={kubeconfig}"]
        while not any(re.fullmatch(last_write, write) for write in guillotine.writes):
            status, output = guillotine.run(old)
            assert status == -signal.SIGKILL, output
        assert web.saved
        assert site.shell(f"kubectl-localpv {arguments}").ok

    assert (witness.replaced, witness.most_down, witness.claims_deleted) == (["web-0", "web-1"], 1, [])
    assert claims.items() <= {name: claim["metadata"]["uid"] for name, claim in web.claims.items()}.items()
    for name, pod in web.pods.items():
        assert (pod.ready, sorted(pod.claims)) == (True, [f"data-{name}", f"logs-{name}"])
    assert DELETE_CLAIMS.items() <= web.live["spec"].items()
    assert web.saved is None

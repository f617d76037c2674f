"""Optional CRDs, installed and changed under a running controller."""

import pytest

from cleanup_controller.observe.machines import KINDS
from common.contract.names import HOSTNAME
from common.kube.errors import NotFound
from common.kube.resources import Resource
from lab.wait import until
from tests.cleanup.harness import CORE_RULES, MACHINE_RULES, on_host

CRDS = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions", "CustomResourceDefinition")
KARPENTER, CLUSTER_API, OPENSHIFT = KINDS
OFTEN = "--crd-check-interval=0.3s"


def versions(*names, served):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return [{"name": name, "served": name == served, "storage": name == names[0], "schema": schema} for name in names]


class Crds:
    def __init__(self, scene):
        self.scene, self.api, self.installed = scene, scene.api, {}

    def install(self, kind, version):
        spec = {
            "group": kind.group,
            "scope": "Cluster" if kind is KARPENTER else "Namespaced",
            "names": {"plural": kind.plural, "kind": kind.kind},
            "versions": versions(version, served=version),
        }
        metadata = {"name": str(kind), "annotations": {"api-approved.kubernetes.io": "unapproved, a test"}}
        self.api.create(CRDS, {"metadata": metadata, "spec": spec})
        self.installed[kind] = Resource(kind.group, version, kind.plural, kind.kind)
        until(lambda: self._offered(kind), f"{kind} in discovery")

    def remove(self, kind):
        self.scene.cluster.delete(CRDS, str(kind))
        until(lambda: not self.api.get(CRDS, str(kind)) and not self._offered(kind))
        del self.installed[kind]

    def add_machine(self, kind, name, node):
        status = {"nodeName": node} if kind is KARPENTER else {"nodeRef": {"name": node}}
        body = {"apiVersion": self.installed[kind].api_version, "kind": kind.kind, "metadata": {"name": name}}
        self.api.create(self.installed[kind], body | {"status": status}, self._namespace(kind))

    def delete_machine(self, kind, name):
        self.api.request("delete", self.installed[kind], name, self._namespace(kind))

    def _namespace(self, kind):
        return "" if kind is KARPENTER else self.scene.namespace

    def _offered(self, kind):
        try:
            offered = self.api.discover(f"/apis/{self.installed[kind].api_version}")["resources"]
        except NotFound:
            return False
        return any(entry["name"] == kind.plural for entry in offered)


@pytest.fixture
def crds(scene):
    crds = Crds(scene)
    yield crds
    for kind in list(crds.installed):
        crds.remove(kind)


def in_use(controller, kind):
    return controller.figure("crd_in_use", resource=str(kind))


def test_cleanup_waits_for_each_kind_of_machine(scene, crds):
    crds.install(Resource(OPENSHIFT.group, "", "controlplanemachinesets", "ControlPlaneMachineSet"), "v1")
    waiting = {}
    for number, (kind, version) in enumerate(zip(KINDS, ["v1", "v1beta2", "v1beta1"], strict=True)):
        crds.install(kind, version)
        crds.add_machine(kind, "m", scene(number))
        crds.add_machine(kind, "unready", None)
        waiting[kind] = scene.pair(number, number)
    scene.node("named", {HOSTNAME: scene("labelled")})
    hand_made = scene.volume("hand-made", terms=[on_host(scene("labelled"))])
    crds.add_machine(KARPENTER, "other", scene("named"))
    controller = scene.start()
    scene.lose("named")
    scene.wait_status(hand_made, "Machine: ")
    for kind, name in waiting.items():
        assert f"m ({kind.group})" in scene.wait_status(name, "Machine: ")
        assert in_use(controller, kind) == 1
    scene.canary()
    for kind, name in waiting.items():
        assert scene.untouched(name, hand_made)
        crds.delete_machine(kind, "m")
        scene.wait_gone(name)


def test_a_crd_that_comes_late_changes_version_and_goes(scene, crds):
    scene.node("a")
    name = scene.pair("pv", "a")
    controller = scene.start(OFTEN)
    assert [in_use(controller, kind) for kind in KINDS] == [0, 0, 0]
    crds.install(KARPENTER, "v1beta1")
    crds.add_machine(KARPENTER, "m", scene("a"))
    until(lambda: in_use(controller, KARPENTER))
    scene.canary()
    scene.lose("a")
    scene.wait_status(name, "Machine: ")

    scene.api.patch(CRDS, str(KARPENTER), {"spec": {"versions": versions("v1beta1", "v1", served="v1")}})
    crds.installed[KARPENTER] = Resource(KARPENTER.group, "v1", KARPENTER.plural, KARPENTER.kind)
    until(lambda: '"version": "v1"' in controller.log())
    scene.canary()
    assert scene.untouched(name)

    crds.remove(KARPENTER)
    scene.wait_gone(name)
    until(lambda: not in_use(controller, KARPENTER))
    controller.wait_ready()
    assert controller.log().count('"starting"') == 1
    assert controller.get("/healthz")[0] == 200


def test_a_forbidden_crd_is_left_out_until_it_is_granted(scene, crds):
    crds.install(KARPENTER, "v1")
    crds.add_machine(KARPENTER, "m", scene("a"))
    controller = scene.start(rules=CORE_RULES)
    scene.wait_gone(scene.volume("first", "a"))
    assert controller.log().count("going on without a CRD that is forbidden") == 1
    assert r"grant the verb \"list\" on \"nodeclaims.karpenter.sh\"" in controller.log()
    assert in_use(controller, KARPENTER) == 0

    scene.cluster.grant(controller.account, MACHINE_RULES)
    until(lambda: in_use(controller, KARPENTER))
    scene.wait_status(scene.volume("second", "a"), "Machine: ")


def test_a_crd_that_was_in_use_is_left_out_only_if_it_stays_forbidden(scene, crds, proxy):
    crds.install(KARPENTER, "v1")
    crds.add_machine(KARPENTER, "m", scene("a"))
    name = scene.pair("pv", "a")

    def forbid(controller):
        proxy.fail("/nodeclaims", 403)
        proxy.cut_watches()
        until(lambda: not in_use(controller, KARPENTER))

    patient = scene.start("--crd-check-interval=1h", proxy=proxy)
    forbid(patient)
    until(lambda: patient.get("/ready")[1].count("\n") == 1 and "HTTP 403" in patient.get("/ready")[1])
    scene.keeps(name)
    patient.stop()
    proxy.heal()
    forbid(scene.start(OFTEN, proxy=proxy))
    scene.wait_gone(name)


@pytest.mark.parametrize("broken", ["/nodeclaims", "/apis/karpenter.sh$"], ids=["list", "discovery"])
def test_nothing_is_deleted_while_a_crd_cannot_be_read(scene, crds, proxy, broken):
    crds.install(KARPENTER, "v1")
    name = scene.pair("pv", "a")
    proxy.fail(broken, 500)
    controller = scene.start(proxy=proxy, ready=False)
    until(lambda: not scene.untouched(name) or "HTTP 500" in scene.status(name))
    scene.keeps(name)
    assert "karpenter.sh" in controller.get("/ready")[1]
    proxy.heal()
    scene.wait_gone(name)

"""The steps that the tests of volumes on demand share. They play the scheduler and the controller."""

from common.contract import names
from common.contract.objects import Claim, Node
from common.contract.on_demand import Pools, provisioner_of
from common.kube.resources import CLAIMS, NODES, STORAGE_CLASSES
from tests.drives.case import MIB
from tests.drives.prepared import drives

OVERHEAD = 10 * MIB  # of each drive: LVM's metadata, and the guard at its end


def make_class_on_demand(case):
    case.cluster.delete(STORAGE_CLASSES, case.name)
    fields = {"volumeBindingMode": "WaitForFirstConsumer", "allowVolumeExpansion": True}
    case.cluster.add_class(case.name, provisioner=provisioner_of(case.name), **fields)


def pool_drives(case, count, kind="scsi", **prepare):
    case.size += 32 * MIB
    make_class_on_demand(case)
    return drives(case, count, kind, onDemand=True, **prepare)


def node_of(case):
    return Node.decode(case.cluster.api.get(NODES, case.node.name))


def pools(case, condition, what):
    return case.wait(lambda: (found := Pools.of(node_of(case).pools, case.name)) and condition(found) and found, what)


def all_free(case):
    return pools(case, lambda found: found.free == found.size > 0, "all of the pools to be free")


def ask(case, *sizes, mode="Block", **spec):
    """Creates one pod's claims, with this node selected."""
    api, made = case.cluster.api, []
    for size in sizes:
        body = {"storageClassName": case.name, "volumeMode": mode, "accessModes": ["ReadWriteOnce"]} | spec
        body["resources"] = {"requests": {"storage": str(size)}}
        made.append(api.create(CLAIMS, {"metadata": {"generateName": f"{case.name}-"}, "spec": body}, "default"))
    notes = {names.SELECTED_NODE: case.node.name, names.TOGETHER: " ".join(each["metadata"]["uid"] for each in made)}
    routed = {"metadata": {"labels": {names.NODE: case.node.name}, "annotations": notes}}
    return [Claim.decode(api.patch(CLAIMS, each["metadata"]["name"], routed, "default")) for each in made]


def bound(case, claim):
    case.wait(lambda: case.cluster.claim_phase(claim.name) == "Bound", f"{claim.name} to bind")
    return case.cluster.volume(case.cluster.api.get(CLAIMS, claim.name, "default")["spec"]["volumeName"])


def served(case, size, **options):
    return bound(case, *ask(case, size, **options))


def told(case, claim_uid, reason):
    """Kubernetes writes an Event with the same reason when its own edit of the claim meets a conflict."""

    def ours():
        events = case.cluster.events(claim_uid, reason)
        return [each for each in events if each.get("source", {}).get("component") != "persistentvolume-controller"]

    return case.wait(ours, f"a {reason} Event")[0]["message"]


def ask_for_more(case, pv, size):
    more = {"resources": {"requests": {"storage": str(size)}}}
    case.cluster.api.patch(CLAIMS, pv.claim.name, {"spec": more}, "default")


def grown(case, pv, size):
    ask_for_more(case, pv, size)
    return case.find(lambda now: now.uid == pv.uid and now.capacity >= size, f"{pv.name} to grow")


def device_size(case, pv):
    return int(case.run(f"busybox blockdev --getsize64 {pv.path}"))


def fill(case, pv, word):
    """With that word on each line, from end to end."""
    count = device_size(case, pv) // MIB
    case.run(f"yes {word} | dd of={pv.path} bs=1M count={count} iflag=fullblock oflag=direct conv=fsync status=none")


def shows(case, pv, word):
    return case.run(f"dd if={pv.path} bs=1M iflag=direct status=none | grep -acm1 {word} || true").strip() != "0"


def reads_as_zero(case, pv, start=0):
    compare = f"cmp -n {device_size(case, pv) - start} -i {start}:0 {pv.path} /dev/zero"
    return not case.run(f"{compare} 2>&1 || true")


def logical_volumes(case, *members):
    devices = " ".join(drive.path for drive in members)
    return case.run(f"lvs --readonly --noheadings -o lv_name --devices $(realpath {devices} | paste -sd,)").split()

"""The steps that the tests of prepared drives share."""

import base64
import re

from common.contract import names
from common.contract.drive import DRIVES
from common.kube.resources import EVENTS, JOBS, NODES, SECRETS
from lab.commands import CommandFailed
from lab.guest.agent import STATE_DIR
from tests.drives.case import MIB, SECRET

TAINT = "not-prepared"
OTHER = "a-neighbours-secret"


def drives(case, count, kind="scsi", **prepare):
    """Gives the test that many drives, and a class that prepares them."""
    case.size += 32 * MIB
    case.select_by_rule()
    case.settings |= {"volumeMode": "Block", "prepare": prepare}
    return [case.plug(kind) for _ in range(count)]


def path(case, number=0, group=0):
    return f"{case.folder}/{case.name}-{group}-{number}"


def reconfigure(case, **settings):
    case.settings |= settings
    case.node.agent.configure(case.node.classes)


def start(case):
    case.together(_start)


def _start(node):
    node.cluster.install_drives_crd()
    node.start_agent()


def restart(case):
    """Boots a tainted Node, and kills the agent in the midst of its work before it starts it for good."""
    case.boot()
    case.together(_start_twice)


def _start_twice(node):
    node.agent.start(node.classes)
    node.machine.run("for try in $(seq 100); do busybox pidof cryptsetup && break; sleep 0.2; done")
    node.agent.kill()
    node.cluster.api.patch(NODES, node.name, {"spec": {"taints": [{"key": TAINT, "effect": "NoSchedule"}]}})
    node.keys |= {"removeNodeNotReadyTaint": "true", "provisionerNotReadyNodeTaintKey": TAINT}
    node.start_agent()


def reinstall(case):
    """From here on, devices are wiped in Jobs."""
    case.power_off()
    case.reinstall()
    case.node.keys["useJobForCleaning"] = "true"
    case.boot()


def notices(case, *words):
    events = case.cluster.api.items(EVENTS, query={"fieldSelector": "reason=ProvisionerNotice"})
    return [event["message"] for event in events if all(word in event["message"] for word in words)]


def notice(case, *words):
    return case.wait(lambda: notices(case, f'class "{case.name}"', *words), f"a notice with {words}")[0]


def raw(*some):
    return b"".join(drive.medium.read(0, drive.medium.size) for drive in some)


def key_file(case, pv):
    group, number = re.search(r"localpv--(\w+)-slice(\d+)", case.run(f"readlink {pv.path}")).groups()
    return f"{STATE_DIR}/keys/localpv-{group}-slice{number}"


def key_of(case, pv):
    return base64.b64decode(case.run(f"base64 {key_file(case, pv)}"))


def level(pv):
    return pv.annotations[names.WIPED].partition(" at ")[0]


def recycled(case, pv):
    """As `Case.recycled`, for a volume that may read as noise."""
    case.release(pv)
    fresh = case.offered(pv.path)
    assert SECRET not in case.read(fresh.path)
    return fresh


def has_blank_ends(case, pv):
    last = int(case.run(f"busybox blockdev --getsize64 {pv.path}")) // MIB - 1
    ends = "; ".join(f"dd if={pv.path} bs=1M skip={at} count=1 iflag=direct status=none" for at in (0, last))
    return case.run(f"({ends}) | tr -d '\\000' | wc -c").strip() == "0"


def run_job(case, pv):
    job = case.wait(lambda: case.cluster.api.get(JOBS, f"cleanup-{pv.name}", "default"), "a Job")
    case.node.agent.command(*job["spec"]["template"]["spec"]["containers"][0]["args"])
    body = {"status": {"succeeded": 1}}
    case.cluster.api.request("patch", JOBS, job["metadata"]["name"], "default", subresource="status", body=body)
    return job


def listed(case, drive, condition=lambda status: status.served):
    def found():
        each = next((d for d in case.cluster.drives(case.node.name) if d.status.serial == drive.serial), None)
        return each if each and each.status.observed_generation == each.generation and condition(each.status) else None

    return case.wait(found, f"the LocalDrive of {drive.serial}")


def ask(case, drive, **spec):
    case.cluster.api.patch(DRIVES, listed(case, drive, lambda status: True).name, {"spec": spec})


def when_the_taint_lifts(case, look):
    seen = []
    case.node.proxy.before_node_patch.append(lambda: seen.append(look()))
    return lambda: case.wait(lambda: seen, "the start-up taint to be lifted")[0]


def recovery_key(case):
    return case.cluster.api.get(SECRETS, "local-volume-provisioner-recovery-key", "default")


def opens_with_the_recovery_key(case, pv):
    lower = case.run(f"readlink {pv.path}").strip().removesuffix("-crypt")
    key = f"echo {recovery_key(case)['data']['key']} | base64 -d"
    try:
        case.run(f"{key} | cryptsetup open --test-passphrase --key-file=- {lower}")
    except CommandFailed:
        return False
    return True

"""One node with one class, and the steps that most agent tests share."""

import os
import sys
from pathlib import Path

from agent.model.wipe import WipeRequest
from common.contract import names
from common.contract.drive import DRIVES
from common.contract.volume import ClaimRef
from common.kube.resources import VOLUMES
from lab.cluster import rule
from lab.host import Host
from lab.wait import stays, until

MIB = 1 << 20
CANARY = b"a tenant's secret"

CLUSTER_RULES = [
    rule("", "persistentvolumes", "get list watch create patch delete"),
    rule("", "persistentvolumeclaims", "get"),
    rule("", "nodes", "get list watch patch"),
    rule("", "events", "create"),
    rule("storage.k8s.io", "storageclasses", "list watch"),
]
NAMESPACE_RULES = [rule("coordination.k8s.io", "leases", "get create update")]


def write_canary(path):
    """In a file, or in the middle of a device, where a look at its ends does not find it."""
    if path.is_dir():
        (path / "secret").write_bytes(CANARY)
        return
    with path.open("r+b", buffering=0) as device:
        device.seek(5 * MIB)
        device.write(CANARY)
        os.fsync(device.fileno())


def write_behind(device, offset, data):
    """Into a loop device's file, so that the kernel counts no write to the device, as with `nvme format`."""
    backing = Path(f"/sys/dev/block/7:{os.minor(device.stat().st_rdev)}/loop/backing_file").read_text().strip()
    with open(backing, "r+b") as file:
        os.pwrite(file.fileno(), data, offset)


def has_canary(path):
    if path.is_dir():
        return (path / "secret").exists()
    with path.open("rb") as device:
        device.seek(5 * MIB)
        return device.read(len(CANARY)) == CANARY


def is_empty(path):
    return {entry.name for entry in path.iterdir()} <= {"lost+found"} if path.is_dir() else not any(path.read_bytes())


def writes_to(device):
    with open(f"/sys/block/{device.name}/stat") as stat:
        return int(stat.read().split()[6])


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def relink(link, target):
    (draft := link.parent.parent / "draft").symlink_to(target)
    draft.rename(link)


def wipe_request(**fields):
    """By default for a PV and a claim that do not exist."""
    unused = dict.fromkeys(("identity", "kind", "folder", "path", "host_path"), "") | {
        "marks": (fields.get("identity", ""),)
    }
    return WipeRequest(**{"pv_name": "no-such-pv", "pv_uid": "uid", "claim": ClaimRef("a", "b", "c")} | unused | fields)


class Rig:
    def __init__(self, plane, cluster, disks, folder, node, storage_class=None):
        self.plane, self.cluster, self.disks, self.api = plane, cluster, disks, cluster.api
        self.node = node
        self.storage_class = storage_class or node
        self.host = Host(folder, node, plane.kubeconfig, cluster.namespace)
        self.folder = self.host.discovery_folder("main")
        self.claims = 0
        self.configure()

    @property
    def agent(self):
        return self.host.agents[-1]

    def configure(self, keys=None, **settings):
        classes = {self.storage_class: {"hostDir": self.folder, **settings}}
        self.host.configure({"storageClassMap": classes, **(keys or {})})

    def start(self, *flags, ready=True, **options):
        """The rescan is an hour away, so whatever happens was woken by an event."""
        agent = self.host.start_agent("--discovery-period=1h", "--config-sync-period=1h", *flags, **options)
        agent.wait_ready("/ready" if ready else "/healthz")
        return agent

    def behind(self, proxy, user=None):
        kubeconfig = self.plane.write_kubeconfig(self.host.folder / "proxied", user, server=proxy.url)
        self.host.env["KUBECONFIG"] = str(kubeconfig)

    def mount(self, name="a", kind="tmpfs"):
        if kind == "tmpfs":
            return self.disks.tmpfs(self.folder / name)
        return self.disks.mount(self.disks.filesystem(kind=kind), self.folder / name, kind)

    def link(self, name="a", device=None):
        (self.folder / name).symlink_to(device or self.disks.device(12 * MIB))
        return self.folder / name

    def add(self, kind, name="a"):
        return self.link(name) if kind == "device" else self.mount(name)

    def volumes(self):
        return self.cluster.volumes(self.node)

    def pv(self, path):
        return next((pv for pv in self.volumes() if pv.path == str(path)), None)

    def wait(self, path, condition, what=""):
        return until(lambda: (pv := self.pv(path)) and condition(pv) and pv, what or f"the PV of {path}")

    def offered(self, path, after=None):
        def fresh(pv):
            return pv.phase == "Available" and not (pv.claim or pv.deleting) and (not after or pv.uid != after.uid)

        return self.wait(path, fresh, f"{path} to be offered")

    def settled(self, path):
        """On offer, and past the one touch that reminds the scheduler of it."""
        return self.wait(path, lambda pv: names.OFFERED in pv.annotations and not pv.claim)

    def held(self, path):
        return self.wait(path, lambda pv: pv.held and pv.released, f"{path} to be held")

    def says(self, path, text, annotation=names.STATUS):
        return self.wait(path, lambda pv: text in pv.annotations.get(annotation, ""), f'"{text}" on the PV of {path}')

    def use(self, path):
        """Binds a claim, writes the canary, and waits until the agent has recorded the claim and stamped the PV."""
        self.claims += 1
        pv = self.cluster.bind(f"{self.node}-{self.claims}", self.offered(path))
        write_canary(path)
        stamped = self.says(path, pv.claim.uid, names.LAST_CLAIM)
        return self.seen_with_data(path) if path.is_dir() else stamped

    def seen_with_data(self, path):
        """Asks for rescans until the agent has said so on the PV, so that this does not change it later."""

        def said():
            (self.folder / ".rescan").mkdir()
            (self.folder / ".rescan").rmdir()
            return names.DATA_SEEN in (pv := self.pv(path)).annotations and pv

        return until(said, f"the agent to see data on {path}")

    def ledger_has(self, text):
        until(lambda: text in (self.host.state_dir / "ledger.json").read_text(), f"{text} in the ledger")

    def release(self, pv):
        self.cluster.release(pv.claim.name)

    def patch(self, pv, **spec):
        return self.api.patch(VOLUMES, pv.name, {"spec": spec})

    def set_policy(self, pv, policy):
        self.patch(pv, persistentVolumeReclaimPolicy=policy)

    def delete(self, pv, force=False):
        self.cluster.delete(VOLUMES, pv.name, force=force)

    def gone(self, pv):
        until(lambda: not (now := self.cluster.volume(pv.name)) or now.uid != pv.uid, f"{pv.name} to go")

    def delete_while_stalled(self, pv, proxy):
        """The agent hears nothing until the PV and its claim are both gone."""
        proxy.stall()
        self.delete(pv)
        self.release(pv)
        self.gone(pv)
        proxy.heal()

    def unchanged(self, pv, seconds=0.7):
        stays(lambda: self.cluster.volume(pv.name) == pv, f"{pv.name} is untouched", seconds)

    def event(self, uid, reason):
        return until(lambda: self.cluster.events(uid, reason), f"a {reason} Event")[0]["message"]

    def metric(self, name, **labels):
        return self.agent.metric(f"local_volume_provisioner_{name}", **labels)

    def cleaner(self, body="", wait=False):
        """A cleaner that counts its runs in `runs` and zeroes the device. With `wait`, not before `finish`."""
        script = self.host.folder / "cleaner.py"
        script.write_text(
            "import os, pathlib, sys, time\n"
            f"here = pathlib.Path({str(self.host.folder)!r})\n"
            "with (here / 'runs').open('a') as runs: print(os.getpid(), file=runs)\n"
            f"while {wait} and not (here / 'finish').exists(): time.sleep(0.02)\n"
            f"{body}\n"
            "device = os.open(os.environ['LOCAL_PV_BLKDEVICE'], os.O_WRONLY | os.O_EXCL)\n"
            "os.pwrite(device, bytes(os.lseek(device, 0, os.SEEK_END)), 0)\n"
        )
        return [sys.executable, "-S", str(script)]

    def runs(self):
        """The process ID of each run of the cleaner."""
        file = self.host.folder / "runs"
        return [int(pid) for pid in file.read_text().split()] if file.exists() else []

    def finish(self):
        (self.host.folder / "finish").touch()

    def drive(self, device, state=None, reason=""):
        """The LocalDrive of that device, once the agent has taken its spec in and says that."""

        def found():
            drive = next((each for each in self.cluster.drives(self.node) if each.status.device == str(device)), None)
            seen = drive and drive.status.observed_generation == drive.generation
            return seen and state in (None, drive.status.state) and reason in drive.status.reason and drive

        return until(found, f'{device} to be {state or "listed"} "{reason}"')

    def ask(self, device, **spec):
        """Replaces the drive's spec. True for `erase` or `forget` stands for its present token."""
        drive = self.drive(device)
        quoted = {key: drive.status.token for key in ("erase", "forget") if spec.get(key) is True}
        self.api.patch(DRIVES, drive.name, {"spec": dict.fromkeys(drive.spec.encode()) | spec | quoted})
        return drive

    def upstream_pv(self, name, path, uid="0b5a1c0e-0000-4000-8000-000000000000", storage_class=None, **spec):
        """A PV with the fields that upstream gives it. With no `uid`, one that was made by hand."""
        here = {"matchExpressions": [{"key": names.HOSTNAME, "operator": "In", "values": [f"{self.node}.host"]}]}
        annotations = {names.PROVISIONED_BY: f"local-volume-provisioner-{self.node}-{uid}"} if uid else {}
        body = {
            "storageClassName": storage_class or self.storage_class,
            "capacity": {"storage": "16Mi"},
            "accessModes": ["ReadWriteOnce"],
            "persistentVolumeReclaimPolicy": "Delete",
            "local": {"path": str(path)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
        }
        self.api.create(VOLUMES, {"metadata": {"name": name, "annotations": annotations}, "spec": body | spec})
        return until(lambda: (pv := self.cluster.volume(name)).phase != "Pending" and pv)

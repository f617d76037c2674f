"""Why a claim waits for a volume that is made on demand, or for its volume to grow. Nothing here has effects."""

from collections.abc import Sequence

from common.contract import names
from common.contract.conditions import Status
from common.contract.objects import Claim, Node
from common.contract.on_demand import Pools, why_not_served
from common.contract.pod import Pod
from common.contract.volume import PersistentVolume
from common.runtime.units import format_bytes
from kubectl_localpv.classify import agent, fit
from kubectl_localpv.classify import volume as volumes
from kubectl_localpv.classify.finding import ClusterView, Finding, finding
from kubectl_localpv.model.storage import Storage
from kubectl_localpv.text import Kubectl, listing, size

_MOST_SHOWN = 3


def before_scheduling(claim: Claim, pod: Pod | None, storage: Storage, cluster: ClusterView) -> list[Finding]:
    """The findings that do not depend on which nodes have room."""
    describe = cluster.kubectl("describe", "pvc", claim.name, "-n", claim.namespace)
    if reason := why_not_served(claim, storage.classes[claim.storage_class]):
        return [finding("NotServed", f"No volume is made for {claim}: {reason}.", ("See what it asks for", describe))]
    if claim.selected_node:
        return _on_selected_node(claim, storage, cluster, describe)
    if pod and pod.node:
        message = (
            f"The pod {pod.name} has a nodeName, so the scheduler never sees it, and selects no node for {claim}. "
            "No volume is made until it does."
        )
        show = cluster.kubectl("get", "pod", pod.name, "-n", claim.namespace, "-o", "yaml")
        purpose = f"Create the pod again with a nodeSelector on {names.HOSTNAME} in place of nodeName. To see it"
        return [finding("NodeNameSet", message, (purpose, show))]
    return []


def _on_selected_node(claim: Claim, storage: Storage, cluster: ClusterView, describe: str) -> list[Finding]:
    name = claim.selected_node
    node = storage.nodes.by_name.get(name)
    pools = Pools.of(node.pools, claim.storage_class) if node else None
    sent_back = ("The controller sends the claim back to the scheduler. If it does not", _controller(cluster.kubectl))
    if not node:
        return [finding("NodeRefused", f"Node {name} was selected for {claim}, and is gone.", sent_back)]
    if pools and claim.uid in pools.refused:
        why = pools.problem or f"the largest volume that it can make is {size(pools.largest)}"
        events = ("See what its agent reports", describe)
        return [
            finding("NodeRefused", f"Node {name} was selected for {claim}, and refused it: {why}.", events, sent_back)
        ]
    message = f"Node {name} was selected for {claim}, and its agent has yet to make the volume."
    found = [
        finding(
            "Provisioning",
            f"{message} It reports: {pools.problem}" if pools and pools.problem else message,
            ("It takes a moment. To see what the agent reports", describe),
            ("The controller passes each claim to its agent. To see whether that runs", _controller(cluster.kubectl)),
        )
    ]
    return found + list(filter(None, [agent.missing(name, cluster)]))


def with_room(claim: Claim, pod: Pod | None, node: str, storage: Storage, kubectl: Kubectl) -> Finding:
    """For a claim that this node could make a volume for."""
    room = f"Node {node} has room for {claim}"
    if storage.advertised is not None and claim.storage_class not in storage.advertised:
        message = f"{room}, but no CSIStorageCapacity tells the scheduler so. The controller makes those, "
        message += "so it is not running."
        return finding("NoController", message, ("Find its pods", _controller(kubectl)))
    if not pod:
        start = ("Start a pod that mounts it", kubectl("apply", "-f", "POD.yaml", "-n", claim.namespace))
        return finding("NoPod", f"{room}, but its volume is made only once a pod uses it.", start)
    message = f"{room}, so storage is not what holds up the pod {pod.name}. {pod.problem}".strip()
    describe = kubectl("describe", "pod", pod.name, "-n", claim.namespace)
    return finding("NotScheduled", message, ("To see what does", describe))


def without_room(claim: Claim, nodes: Sequence[Node], storage: Storage, cluster: ClusterView) -> list[Finding]:
    """For a claim that none of these nodes can make a volume for, beside the other claims of its pod."""
    name = claim.storage_class
    offers = {node.name: fit.largest_on_demand(node, name, storage) for node in nodes}
    pools = {node.name: each for node in nodes if (each := Pools.of(node.pools, name))}
    best = max(offers, key=offers.__getitem__)
    message = f"No pool of the class {name} on {listing(list(offers))} has room for the {size(claim.size)} of {claim}."
    if offers[best] >= claim.size:
        message += f" It would fit on {best}, but not together with the other claims of its pod."
    elif offers[best]:
        message += f" The largest volume on offer is {size(offers[best])}, on {best}."
    if zeroing := [f"{size(each.zeroing)} on {node}" for node, each in pools.items() if each.zeroing]:
        message += f" This becomes free once it has been zeroed: {listing(zeroing)}."
    show = cluster.kubectl("localpv", "capacity", "--class", name)
    found = [finding("NoRoom", message, ("Ask for less, add a drive, or delete a claim. To see the pools", show))]
    found = agent.idle_rule(name, offers, cluster) or found
    for node in [node for node, each in pools.items() if each.problem][:_MOST_SHOWN]:
        found.append(pool_problem(name, node, pools[node], cluster.kubectl))
    unused = [v for v in storage.of_class(name) if v.released and storage.nodes.node_of(v) in offers]
    for volume in sorted(unused, key=lambda volume: -volume.capacity)[:_MOST_SHOWN]:
        found += [volumes.space_kept(volume, cluster.kubectl)] if volume.wipe_at else volumes.diagnose(volume, cluster)
    if len(pools) <= _MOST_SHOWN:
        found += filter(None, (agent.missing(node, cluster) for node in pools))
    return list(dict.fromkeys(found))


def pool_problem(storage_class: str, node: str, pools: Pools, kubectl: Kubectl) -> Finding:
    drives = ("See its drives", kubectl("localpv", "drives", "--node", node))
    return finding("PoolProblem", f"The pool of {storage_class} on {node}: {pools.problem}", drives)


def growth(claim: Claim, volume: PersistentVolume, kubectl: Kubectl) -> Finding:
    """For a bound claim that asks for more than its PV has."""
    asks = f"{claim} asks for {size(claim.size)}, and {volume.name} has {size(volume.capacity)}"
    command = kubectl("localpv", "move", f"pvc/{claim.name}", "-n", claim.namespace, "--size", format_bytes(claim.size))
    move = ("To move the data to a volume of that size", command)
    if volume.status.code == Status.WAITING:
        return finding("CannotGrow", f"{asks}: {volume.status.message}", move)
    if names.POOL in volume.annotations:
        again = kubectl("localpv", "explain", f"pvc/{claim.name}", "-n", claim.namespace)
        return finding("Growing", f"{asks}. The agent is about to grow it.", ("To look again", again))
    why = "A slice has a fixed size. A mount or link that you made follows its disk, if you grow that."
    return finding("CannotGrow", f"{asks}. The agent grows only volumes that it made on demand. {why}", move)


def _controller(kubectl: Kubectl) -> str:
    return kubectl("get", "pods", "-A", "-l", agent.CONTROLLER_PODS)

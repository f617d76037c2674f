"""Gathers the facts about one PV or claim, and prints the findings."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from common.contract import names
from common.kube.errors import Forbidden
from common.kube.resources import LEASES, PODS
from common.runtime.errors import UsageError
from kubectl_localpv.explain import claim as claims
from kubectl_localpv.explain import volume as volumes
from kubectl_localpv.explain.finding import Finding, Surroundings
from kubectl_localpv.mend import read_local_volume
from kubectl_localpv.records import Pod
from kubectl_localpv.session import Session
from kubectl_localpv.storage import Storage, read_nodes


def explain_volume(session: Session, name: str, form: str) -> None:
    volume = read_local_volume(session.api, name)
    around = Surroundings(read_nodes(session.api, labels_only=True), _live_agents(session), session.kubectl)
    state = f"bound to {volume.claim}" if volume.claim else "available"
    fine = Finding("OK", f"{name} is {state}, and nothing is wrong with it.")
    _show(session, f"pv/{name}", volumes.diagnose(volume, around) or [fine], form)


def explain_claim(session: Session, name: str, form: str) -> None:
    api, namespace = session.api, session.namespace
    storage = Storage.read(api, namespace)
    if not (claim := storage.claims.get(name)):
        raise UsageError(f"there is no claim {name} in the namespace {namespace}; choose another with -n")
    pod = next((pod for pod in map(Pod.decode, api.items(PODS, namespace)) if name in pod.claims), None)
    around = Surroundings(storage.nodes, _live_agents(session), session.kubectl)
    fine = Finding("OK", f"{claim} is bound to {claim.volume}, and nothing is wrong with it.")
    _show(session, f"pvc/{name}", claims.diagnose(claims.Case(claim, pod, storage, around)) or [fine], form)


def _live_agents(session: Session) -> dict[str, bool] | None:
    """This has to compare two machines' clocks, so it only ever informs."""
    try:
        leases = list(session.api.items(LEASES, query={"labelSelector": names.NODE}))
    except Forbidden:
        session.terminal.warn("Warning: whether agents are live was not checked; that needs list on leases everywhere")
        return None
    live: dict[str, bool] = {}
    for lease in leases:
        node, spec = lease["metadata"]["labels"][names.NODE], lease.get("spec", {})
        live.setdefault(node, False)
        if spec.get("holderIdentity") and spec.get("renewTime"):
            end = datetime.fromisoformat(spec["renewTime"]) + timedelta(seconds=spec.get("leaseDurationSeconds", 0))
            live[node] |= session.api.clock.now() < end
    return live


def _show(session: Session, subject: str, findings: Sequence[Finding], form: str) -> None:
    terminal = session.terminal
    if form in ("json", "yaml"):
        entries = [
            {"cause": entry.cause, "message": entry.message, "remedies": [r._asdict() for r in entry.remedies]}
            for entry in findings
        ]
        terminal.document({"subject": subject, "findings": entries}, form)
        return
    for index, entry in enumerate(findings):
        if index:
            terminal.say()
        terminal.say(f"{entry.cause}: {entry.message}")
        for remedy in entry.remedies:
            terminal.say(f"  {remedy.purpose}:")
            terminal.say(f"    {remedy.command}")

"""Gathers the facts about one PV or claim, and prints the findings."""

from collections.abc import Sequence

from common.kube.errors import Forbidden
from common.kube.resources import PODS
from common.runtime.errors import UsageError
from kubectl_localpv.classify import claim as claims
from kubectl_localpv.classify import volume as volumes
from kubectl_localpv.classify.finding import ClusterView, Finding
from kubectl_localpv.model.pod import Pod
from kubectl_localpv.observe.agents import read_live_agents
from kubectl_localpv.observe.storage import read_local_volume, read_nodes, read_storage
from kubectl_localpv.session import Session


def explain_volume(session: Session, name: str, form: str) -> None:
    volume = read_local_volume(session.api, name)
    cluster = ClusterView(read_nodes(session.api, labels_only=True), _live_agents(session), session.kubectl)
    state = f"bound to {volume.claim}" if volume.claim else "available"
    fine = Finding("OK", f"{name} is {state}, and nothing is wrong with it.")
    _show(session, f"pv/{name}", volumes.diagnose(volume, cluster) or [fine], form)


def explain_claim(session: Session, name: str, form: str) -> None:
    api, namespace = session.api, session.namespace
    storage = read_storage(api, namespace)
    if not (claim := storage.claims.get(name)):
        raise UsageError(f"there is no claim {name} in the namespace {namespace}; choose another with -n")
    pod = next((pod for pod in map(Pod.decode, api.items(PODS, namespace)) if name in pod.claims), None)
    cluster = ClusterView(storage.nodes, _live_agents(session), session.kubectl)
    fine = Finding("OK", f"{claim} is bound to {claim.volume}, and nothing is wrong with it.")
    _show(session, f"pvc/{name}", claims.diagnose(claims.Case(claim, pod, storage, cluster)) or [fine], form)


def _live_agents(session: Session) -> dict[str, bool] | None:
    try:
        return read_live_agents(session.api)
    except Forbidden:
        session.terminal.warn("Warning: whether agents are live was not checked; that needs list on leases everywhere")
        return None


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

"""`explain`: says why volumes, claims, pods, StatefulSets, nodes or drives are stuck, and what to do about it."""

from collections.abc import Collection, Sequence
from functools import cached_property

from common.contract.volume import ClaimRef
from common.kube.errors import Forbidden
from common.runtime.errors import UsageError
from kubectl_localpv.classify import agent, claim, drive, duplicates, node, volume, workload
from kubectl_localpv.classify.drive_requests import reached_by
from kubectl_localpv.classify.finding import ClusterView, Finding, in_order
from kubectl_localpv.model.subject import Kind, Subject
from kubectl_localpv.observe.drives import read_drives
from kubectl_localpv.observe.snapshot import Snapshot
from kubectl_localpv.session import Session
from kubectl_localpv.terminal import DOCUMENT_FORMS, Terminal

_NOUNS = {Kind.CLAIM: "claim", Kind.POD: "pod", Kind.SET: "StatefulSet", Kind.VOLUME: "PV", Kind.NODE: "Node"}


def explain(session: Session, subjects: Sequence[Subject], form: str) -> None:
    """As kubectl does, this shows the subjects that exist before it fails for those that do not."""
    about_pods = any(subject.kind not in (Kind.VOLUME, Kind.NODE, Kind.DRIVE) for subject in subjects)
    explainer = _Explainer(session, about_pods)
    answers: dict[Subject, list[Finding]] = {}
    errors = []
    for subject in subjects:
        try:
            answers |= {match: explainer.diagnose(match) for match in explainer.resolve(subject)}
        except UsageError as error:
            errors.append(str(error))
    if answers:
        _show(session.terminal, answers, form, several=len(subjects) > 1 or len(answers) > 1)
    if errors:
        raise UsageError("; ".join(errors))


class _Explainer:
    def __init__(self, session: Session, about_pods: bool) -> None:
        self._session = session
        self._seen = Snapshot(session.api, session.namespace, about_pods, session.terminal.warn)

    def resolve(self, subject: Subject) -> list[Subject]:
        """A bare name stands for every object that has it, among the kinds that the user may list."""
        name, namespace = subject.name, self._session.namespace
        if subject.kind:
            if name in self._names(subject.kind):
                return [subject]
            if subject.kind is Kind.DRIVE:
                with self._session.needing_drives():
                    read_drives(self._session.api, name=name)  # This fails if the CRD or a permission is missing.
                raise UsageError(f"there is no drive {name}; see kubectl localpv drives")
            if subject.kind in (Kind.VOLUME, Kind.NODE):
                raise UsageError(f"there is no {_NOUNS[subject.kind]} {name}; see kubectl localpv list")
            raise UsageError(
                f"there is no {_NOUNS[subject.kind]} {name} in the namespace {namespace}; choose another with -n"
            )
        matches, refusal = [], None
        for kind in Kind:
            try:
                matches += [Subject(kind, name)] if name in self._names(kind) else []
            except Forbidden as error:
                refusal = error
        if not matches:
            nothing = f"no PV or Node is named {name}, and no claim, pod or StatefulSet in the namespace {namespace}"
            raise refusal or UsageError(f"{nothing}; choose another with -n")
        return matches

    def diagnose(self, subject: Subject) -> list[Finding]:
        seen, name, namespace = self._seen, subject.name, self._session.namespace
        match subject.kind:
            case Kind.DRIVE:
                (asked,) = reached_by(subject, seen.drives)
                found = drive.diagnose(asked, self._session.kubectl)
                found += filter(None, [agent.missing(asked.status.node, self._cluster)])
                fine = f"Nothing is wrong with the drive {drive.describe(asked)}."
            case Kind.VOLUME if name not in seen.volumes:
                idle = filter(drive.offers_nothing, reached_by(subject, seen.drives))
                found = [entry for each in idle for entry in drive.diagnose(each, self._session.kubectl)]
                fine = f"{name} has just been published again."
            case Kind.VOLUME:
                if not (pv := seen.volumes[name]).path:
                    raise UsageError(f"{name} is not a local volume; see kubectl describe pv {name}")
                found = volume.diagnose(pv, self._cluster)
                fine = f"{name} is {f'bound to {pv.claim}' if pv.claim else 'available'}, and nothing is wrong with it."
            case Kind.CLAIM if name not in seen.claims:
                found = claim.left_behind(ClaimRef(namespace, name), self._cluster)
                fine = f"{namespace}/{name} was deleted."
            case Kind.CLAIM:
                pvc = seen.claims[name]
                user = next((pod for pod in seen.pods.values() if name in pod.claims), None)
                found = claim.diagnose(claim.Case(pvc, user, seen.storage, self._cluster))
                fine = f"{pvc} is bound to {pvc.volume}, and nothing is wrong with it."
            case Kind.POD:
                found = workload.diagnose_pod(seen.pods[name], namespace, seen.storage, self._cluster)
                fine = f"Nothing is wrong with the storage of the pod {name}."
            case Kind.SET:
                found = workload.diagnose_set(seen.stateful_sets[name], seen.pods, seen.storage, self._cluster)
                fine = f"Nothing is wrong with the storage of the StatefulSet {name}."
            case _:
                found = node.diagnose(name, self._cluster)
                fine = f"Nothing is wrong with the local volumes of Node {name}."
        return in_order(found) or [Finding("OK", f"{fine} {self._fullness(subject)}".strip())]

    def _fullness(self, subject: Subject) -> str:
        """A sentence for a subject with which nothing is wrong."""
        seen = self._seen
        if seen.unmeasured:
            return f"But {seen.unmeasured}."
        name = pvc.volume if subject.kind is Kind.CLAIM and (pvc := seen.claims.get(subject.name)) else subject.name
        pv = seen.volumes.get(name) if subject.kind in (Kind.CLAIM, Kind.VOLUME) else None
        return f"It {volume.describe_fullness(fullness)}." if pv and (fullness := seen.fullness_of(pv)) else ""

    def _names(self, kind: Kind) -> Collection[str]:
        seen = self._seen
        match kind:
            case Kind.CLAIM:
                # A deleted claim can still be explained while its data waits to be wiped.
                deleted = (pv.claim for pv in seen.volumes.values() if pv.wipe_at and pv.claim)
                return {*seen.claims, *(each.name for each in deleted if each.namespace == self._session.namespace)}
            case Kind.POD:
                return seen.pods
            case Kind.SET:
                return seen.stateful_sets
            case Kind.VOLUME:
                # A PV that was withdrawn can be explained by its drive.
                idle = filter(drive.offers_nothing, seen.drives)
                return {*seen.volumes, *(name for each in idle for name in each.status.withdrawn_volumes)}
            case Kind.DRIVE:
                return {each.name for each in seen.drives}
            case Kind.NODE:
                # A Node that is gone can still be explained while it has volumes.
                return {*seen.nodes.by_name, *(seen.nodes.node_of(pv) for pv in seen.volumes.values() if pv.path)}

    @cached_property
    def _cluster(self) -> ClusterView:
        seen = self._seen
        return ClusterView(
            drives=seen.drives,
            nodes=seen.nodes,
            volumes=seen.volumes,
            duplicates=duplicates.find(seen.volumes.values(), seen.nodes),
            agents=seen.agents,
            fullness_of=seen.fullness_of,
            rejections=seen.rejections,
            agent_writes=seen.agent_writes,
            claim_of=seen.claim_of,
            kubectl=self._session.kubectl,
        )


def _show(terminal: Terminal, answers: dict[Subject, list[Finding]], form: str, several: bool) -> None:
    if form in DOCUMENT_FORMS:
        items = [
            {"subject": str(subject), "findings": [each.encode() for each in found]}
            for subject, found in answers.items()
        ]
        terminal.document({"items": items} if several else items[0], form)
        return
    lines = []
    for subject, found in answers.items():
        lines += [f"# {subject}"] if several else []
        lines += [line for entry in found for line in (*entry.lines(), "")]
    for line in lines[:-1]:
        terminal.say(line)

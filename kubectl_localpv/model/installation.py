"""The whole installation at one moment, as `status` sees it."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime

from common.contract.drive import LocalDrive
from common.contract.objects import Claim
from common.contract.pod import Pod
from common.kube.documents import Json
from common.runtime.frozen import frozen
from kubectl_localpv.model.fullness import Fullness
from kubectl_localpv.model.holder import Holder
from kubectl_localpv.model.rejection import Rejection
from kubectl_localpv.model.storage import Storage


@frozen(kw_only=True)
class Workload:
    """The agents' DaemonSet, or the controller's Deployment."""

    document: Json
    wanted: int
    ready: int
    denied: Sequence[str] = ()  # These are the permissions that its account lacks, such as "list nodes".

    @property
    def namespace(self) -> str:
        return str(self.document["metadata"]["namespace"])

    @property
    def name(self) -> str:
        return str(self.document["metadata"]["name"])

    @property
    def account(self) -> str:
        return str(self.document["spec"]["template"]["spec"].get("serviceAccountName", "default"))

    @property
    def flags(self) -> dict[str, str]:
        """Those of its first container, without their dashes. One with no value is "true"."""
        arguments = self.document["spec"]["template"]["spec"]["containers"][0].get("args", ())
        return {
            name.lstrip("-"): value if has else "true" for name, has, value in (a.partition("=") for a in arguments)
        }

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@frozen(kw_only=True)
class WaitingPod:
    """A pod with no node that uses a claim of a local class."""

    namespace: str
    pod: Pod
    storage: Storage  # This has the claims and pods of its namespace.


@frozen(kw_only=True)
class Installation:
    """None stands for what could not be read, and `gaps` then has a sentence that says why."""

    storage: Storage
    local_classes: Collection[str]  # the names of those that an agent serves, or has published a PV of
    daemon_sets: Sequence[Workload] | None
    deployments: Sequence[Workload] | None
    agents: Sequence[Holder] | None
    controllers: Sequence[Holder] | None
    drives: Sequence[LocalDrive]
    lacks_crd: bool
    policies: Sequence[str] | None  # These are the names of the chart's admission policies that have their bindings.
    rejections: Sequence[Rejection]
    agent_writes: Mapping[str, datetime | None]
    fullness: Mapping[str, Fullness]  # The key is a PV's name, as is that of the next field.
    deleted_claims: Mapping[str, Claim]  # These are deleted, but still bound.
    waiting_pods: Sequence[WaitingPod]
    moves: Sequence[Json]  # These are the ConfigMaps of unfinished moves.
    gaps: Sequence[str]

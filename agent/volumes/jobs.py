"""Wipe Jobs: their manifests, and keeping track of them."""

import math
import posixpath
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from agent.cluster.retries import RetryKey
from agent.config.model import Toleration
from agent.model.wipe import WipeError, WipeRequest
from agent.volumes.writer import Write
from common.contract import names
from common.kube.api import Api
from common.kube.cache import WatchCache
from common.kube.documents import Json, version_of
from common.kube.errors import ApiError, Conflict, Forbidden, NotFound
from common.kube.resources import EVENTS, JOBS, PODS
from common.runtime import flags
from common.runtime.frozen import frozen
from common.runtime.logs import printable
from common.runtime.tasks import OUTLASTS_A_PASS, Late, Tasks

CLAIM_UID = names.PREFIX + "claim-uid"  # an annotation
VERSION = names.PREFIX + "version"  # an annotation: that of the agent which made the Job
ENTRY_POINT = "/local-provisioner"
ASK_AGAIN_AFTER = 60.0  # when we may not read Jobs
ASK_ABOUT_POD_EVERY = 5.0
# Kubernetes gives these to a DaemonSet's pods, so that they run on a node that is drained or short of something.
_NODE_TROUBLES = {
    **dict.fromkeys(("not-ready", "unreachable"), "NoExecute"),
    **dict.fromkeys(("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"), "NoSchedule"),
}
_LIKE_A_DAEMON = [
    {"key": f"node.kubernetes.io/{trouble}", "operator": "Exists", "effect": effect}
    for trouble, effect in _NODE_TROUBLES.items()
]
_NO_POD = "it has no pod yet"
_NO_IMAGE = "useJobForCleaning is on and JOB_CONTAINER_IMAGE is not set; set it to the agent's image"


@frozen(kw_only=True)
class Job:
    name: str
    uid: str
    version: int
    pv_name: str
    pv_uid: str
    claim_uid: str
    started: str
    succeeded: bool
    failure: str
    has_pods: bool
    pod_is_running: bool
    deleting: bool
    foreign: bool  # made by another version or program: the agent waits for it to end, and then wipes again

    @classmethod
    def decode(cls, document: Json) -> Self:
        meta, status = document["metadata"], document.get("status", {})
        labels, annotations = meta.get("labels", {}), meta.get("annotations", {})
        failed = [c for c in status.get("conditions", ()) if (c["type"], c["status"]) == ("Failed", "True")]
        return cls(
            name=meta["name"],
            uid=meta["uid"],
            version=version_of(document),
            pv_name=labels.get("pv", ""),
            pv_uid=labels.get("pvuuid", ""),
            claim_uid=annotations.get(CLAIM_UID, ""),
            started=meta["creationTimestamp"],
            succeeded=status.get("succeeded", 0) > 0,
            failure=failed[0].get("message") or failed[0].get("reason") or "it failed" if failed else "",
            has_pods=bool(status.get("active") or status.get("terminating")),
            pod_is_running=bool(status.get("ready")),
            deleting="deletionTimestamp" in meta,
            foreign=annotations.get(VERSION) != flags.version(),
        )

    @property
    def finished(self) -> bool:
        return (self.succeeded or bool(self.failure)) and not self.has_pods

    def is_for(self, pv_uid: str, claim_uid: str) -> bool:
        return self.pv_uid == pv_uid and (self.foreign or self.claim_uid == claim_uid)


class Jobs:
    """Watches this node's Jobs while useJobForCleaning is on. Otherwise it gets a Job by name, in case one is left."""

    def __init__(
        self, api: Api, namespace: str, node: str, state_dir: Path, env: Mapping[str, str], wake: Callable[[], None]
    ) -> None:
        self.namespace = namespace
        self._api = api
        self._node = node
        self._state_dir = state_dir
        self._env = env
        self._wake = wake
        self._cache: WatchCache[Job] | None = None
        self._thread: threading.Thread | None = None
        self._forbidden_until = 0.0
        self._to_delete: dict[str, Job] = {}
        self._pod_reads: Tasks[str, str] = Tasks(api.clock, wake, (ApiError,), good_for=OUTLASTS_A_PASS)
        self._not_started: dict[str, tuple[float, str]] = {}  # by the Job's UID: when that was last asked, and why

    def switch(self, on: bool) -> None:
        if on and self._cache is None:
            self._cache = WatchCache(
                self._api,
                JOBS,
                Job.decode,
                namespace=self.namespace,
                query={"labelSelector": f"{names.HOSTNAME}={names.label_value(self._node)},pvuuid"},
                on_change=lambda _: self._wake(),
                on_sync=self._wake,
            )
            self._thread = threading.Thread(target=self._cache.run, name="jobs", daemon=True)
            self._thread.start()
        elif not on and self._cache is not None:
            self._cache.stop()
            self._cache = self._thread = None

    def problems(self) -> list[str]:
        if (cache := self._cache) is None:
            return []
        return cache.problems() + ([] if self._env.get("JOB_CONTAINER_IMAGE") else [_NO_IMAGE])

    def dead(self) -> list[str]:
        return ["the jobs loop has died; see the log"] if (t := self._thread) and t.ident and not t.is_alive() else []

    def known(self) -> list[Job]:
        return self._cache.values() if self._cache is not None and self._cache.synced else []

    def find(self, pv_name: str) -> Job | None:
        name = job_name(pv_name)
        if self._cache is not None and self._cache.synced:
            return self._cache.get(f"{self.namespace}/{name}")
        if self._cache is None and self._api.clock.monotonic() < self._forbidden_until:
            return None
        try:
            document = self._api.get(JOBS, name, self.namespace)
        except Forbidden:
            if self._cache is not None:
                raise
            self._forbidden_until = self._api.clock.monotonic() + ASK_AGAIN_AFTER
            return None
        return Job.decode(document) if document else None

    def why_not_started(self, job: Job) -> str:
        """Why the Job has no running pod. Empty if a pod turns out to be running after all."""
        now = self._api.clock.monotonic()
        asked, why = self._not_started.get(job.uid, (-math.inf, _NO_POD))
        if now - asked >= ASK_ABOUT_POD_EVERY:
            answer = self._pod_reads.run({job.uid: partial(self._ask_why_not_started, job)})[job.uid]
            if not isinstance(answer, Late):
                why = answer if isinstance(answer, str) else f"its pod cannot be looked at ({answer})"
                recent = {uid: each for uid, each in self._not_started.items() if now - each[0] < ASK_AGAIN_AFTER}
                self._not_started = recent | {job.uid: (now, why)}
        return printable(why)

    def _ask_why_not_started(self, job: Job) -> str:
        own_pods = {"labelSelector": f"batch.kubernetes.io/controller-uid={job.uid}"}
        for pod in self._api.items(PODS, self.namespace, own_pods):
            if pod["status"].get("phase") not in ("Failed", "Succeeded"):
                return _why_it_waits(pod["status"])
        refusals = {"fieldSelector": f"involvedObject.uid={job.uid},reason=FailedCreate"}
        return next((event["message"] for event in self._api.items(EVENTS, self.namespace, refusals)), _NO_POD)

    def create(self, request: WipeRequest, tolerations: Sequence[Toleration]) -> None:
        created = self._api.create(JOBS, self._manifest(request, tolerations), self.namespace)
        if (cache := self._cache) is not None:
            cache.remember(created)

    def delete(self, job: Job) -> None:
        """Queues the Job's deletion, which `deletions` returns as a write."""
        if not job.deleting:
            self._to_delete[job.uid] = job

    def deletions(self) -> list[Write]:
        """The writes that were asked for since the last call."""
        jobs, self._to_delete = self._to_delete.values(), {}
        return [
            Write(key=RetryKey("delete", "", job.name), content=job.uid, send=partial(self._delete, job))
            for job in jobs
        ]

    def _delete(self, job: Job) -> None:
        """An unfinished Job is deleted in the foreground, so that it blocks its volume until its pod is gone."""
        with suppress(NotFound, Conflict):
            how = "Background" if job.finished else "Foreground"
            self._api.delete(JOBS, job.name, self.namespace, uid=job.uid, propagation=how)

    def _manifest(self, request: WipeRequest, tolerations: Sequence[Toleration]) -> Json:
        env = self._env
        if not env.get("JOB_CONTAINER_IMAGE"):
            raise WipeError(_NO_IMAGE)
        folders = {
            "class": (posixpath.dirname(request.host_path), request.folder),
            "dev": ("/dev", "/dev"),
            "state": (env.get("JOB_STATE_HOST_DIR") or str(self._state_dir), str(self._state_dir)),
        }
        if request.folder == "/dev":
            del folders["class"]
        # The kubelet expands $(NAME) in a container's arguments. JSON can spell a dollar sign another way.
        encoded = TypeAdapter(WipeRequest).dump_json(request).decode().replace("$", "\\u0024")
        container = {
            "name": "cleaner",
            "image": env["JOB_CONTAINER_IMAGE"],
            "imagePullPolicy": env.get("JOB_IMAGE_PULL_POLICY") or None,
            "command": [ENTRY_POINT],
            "args": [f"--state-dir={self._state_dir}", f"--wipe-job={encoded}"],
            "env": [{"name": "LOCAL_PV_BLKDEVICE", "value": request.path.replace("$", "$$")}],
            "securityContext": {"privileged": True},
            "volumeMounts": [{"name": name, "mountPath": inside} for name, (_, inside) in folders.items()],
        }
        this_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [self._node]}]}
        pod = {
            "containers": [container],
            "restartPolicy": "OnFailure",
            "serviceAccountName": env.get("JOB_SERVICE_ACCOUNT", ""),
            "imagePullSecrets": [{"name": name} for name in env.get("JOB_IMAGE_PULL_SECRETS", "").split(",") if name],
            "affinity": {
                "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [this_node]}}
            },
            "tolerations": [*(toleration.encode() for toleration in tolerations), *_LIKE_A_DAEMON],
            "volumes": [{"name": name, "hostPath": {"path": outside}} for name, (outside, _) in folders.items()],
        }
        metadata = {
            "name": job_name(request.pv_name),
            "labels": {
                names.HOSTNAME: names.label_value(self._node),
                "pv": names.label_value(request.pv_name),
                "pvuuid": request.pv_uid,
            },
            "annotations": {
                "device": request.path,
                "start-time": self._api.clock.timestamp(),
                CLAIM_UID: request.claim.uid,
                VERSION: flags.version(),
            },
        }
        return {"metadata": metadata, "spec": {"template": {"spec": pod}}}


def _why_it_waits(pod_status: Json) -> str:
    unscheduled = (c for c in pod_status.get("conditions", ()) if (c["type"], c["status"]) == ("PodScheduled", "False"))
    waiting = (each["state"].get("waiting") for each in pod_status.get("containerStatuses", ()))
    if cause := next(filter(None, (*waiting, *unscheduled)), None):
        return ": ".join(filter(None, (cause.get("reason"), cause.get("message"))))
    return "" if pod_status.get("phase") == "Running" else "its pod is pending"


def job_name(pv_name: str) -> str:
    return names.label_value(f"cleanup-{pv_name}")

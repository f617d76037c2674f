"""The controller's metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge

PREFIX = "local_volume_node_cleanup"


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, purpose: str, *labels: str) -> Counter:
            return Counter(name, purpose, labels, namespace=PREFIX, registry=registry)

        def gauge(name: str, purpose: str, *labels: str) -> Gauge:
            return Gauge(name, purpose, labels, namespace=PREFIX, registry=registry)

        self.volumes_deleted = counter("persistentvolume_delete_total", "PVs deleted", "phase")
        self.volumes_failed = counter("persistentvolume_delete_failed_total", "Failed tries to delete a PV", "phase")
        self.claims_deleted = counter("persistentvolumeclaim_delete_total", "Claims deleted")
        self.claims_failed = counter("persistentvolumeclaim_delete_failed_total", "Failed tries to delete a claim")
        self.paused = gauge("paused", "1 on the leader while the brake keeps a claim from being deleted")
        self.missing_nodes = gauge("missing_nodes", "Nodes that are gone and still have bound claims")
        self.stale_volumes = gauge("stale_volumes", "PVs of opted-in classes whose Node is gone")
        self.duplicate_volumes = gauge("duplicate_volumes", "PVs of opted-in classes with another PV's node and path")
        self.crd_in_use = gauge("crd_in_use", "1 while objects of this optional kind are watched", "resource")
        self.dead_volumes = gauge("dead_volumes", "Bound PVs of opted-in classes whose drive is dead")
        self.replacements_paused = gauge("replacements_paused", "Dead PVs that are kept because many died at once")
        self.replacements = counter("replacements_total", "Claims deleted because their drive was dead")
        self.claims_sent_back = counter("claims_sent_back_total", "Claims sent back to the scheduler", "cause")
        for cause in ("refused", "no-agent", "no-node", "alone"):
            self.claims_sent_back.labels(cause)
        for phase in ("Available", "Released", "Failed"):
            self.volumes_deleted.labels(phase)
            self.volumes_failed.labels(phase)

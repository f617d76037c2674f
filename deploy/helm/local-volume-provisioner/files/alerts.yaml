# A Prometheus rule file, which the chart also wraps in a PrometheusRule. docs/monitoring.md has a runbook for each alert.
# Every rule aggregates by max or min, so that a pod which is scraped twice, or a standby beside its leader, counts once.
groups:
  - name: local-volume-provisioner
    rules:
      - alert: LocalVolumeWipeFailing
        expr: max by (node, pv) (local_volume_provisioner_wipe_failures) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A released local volume cannot be wiped
          description: >-
            The wipe of {{ $labels.pv }} on {{ $labels.node }} keeps failing, so the disk is not offered again.
            See: kubectl localpv explain pv/{{ $labels.pv }}

      - alert: LocalVolumeHeld
        expr: max by (node, class) (local_volume_provisioner_volumes{state="held"}) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A local volume that may hold data waits for an operator
          description: >-
            Class {{ $labels.class }} on {{ $labels.node }} has held volumes ({{ $value }}), which no claim can get.
            See: kubectl localpv list --state held

      - alert: LocalVolumeDiskMissing
        expr: >-
          max by (node, class, pv, problem)
          (local_volume_provisioner_volume_unhealthy{problem=~"Missing|Different"}) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The disk of a local volume is gone
          description: >-
            The disk of {{ $labels.pv }} is no longer at its path on {{ $labels.node }}.
            See: kubectl localpv explain pv/{{ $labels.pv }}

      - alert: LocalVolumeUnhealthy
        expr: >-
          max by (node, class, pv, problem)
          (local_volume_provisioner_volume_unhealthy{problem!~"Missing|Different"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The disk of a local volume has a problem
          description: >-
            {{ $labels.pv }} on {{ $labels.node }} is reported as {{ $labels.problem }}.
            See: kubectl localpv explain pv/{{ $labels.pv }}

      # The agent measures the mounts that it publishes. Only the kubelet measures a filesystem that it made on a device.
      - alert: LocalVolumeNearlyFull
        expr: |-
          max by (node, class, pv, claim_namespace, claim) (
            local_volume_provisioner_volume_claim > 0 and on (pv) (
              local_volume_provisioner_filesystem_used_bytes > 0
                >= 9 * local_volume_provisioner_filesystem_free_bytes
              or local_volume_provisioner_filesystem_used_inodes > 0
                >= 9 * local_volume_provisioner_filesystem_free_inodes
            )
            or local_volume_provisioner_volume_claim > 0 and on (claim_namespace, claim) label_join(label_join(
              kubelet_volume_stats_used_bytes > 0 >= 9 * kubelet_volume_stats_available_bytes
              or kubelet_volume_stats_inodes_used > 0 >= 9 * kubelet_volume_stats_inodes_free,
            "claim_namespace", "", "namespace"), "claim", "", "persistentvolumeclaim")
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A local volume is nearly full
          description: >-
            The claim {{ $labels.claim_namespace }}/{{ $labels.claim }} has used 90% or more of its space or its inodes.
            See: kubectl localpv explain pvc/{{ $labels.claim }} -n {{ $labels.claim_namespace }}

      - alert: LocalVolumeDriveMissing
        expr: max by (node, drive) (local_volume_provisioner_drive_state{state="Missing"}) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A drive that was in service is gone
          description: >-
            The drive {{ $labels.drive }} on {{ $labels.node }} is no longer attached.
            See: kubectl localpv drives --node {{ $labels.node }} -o wide

      - alert: LocalVolumeDriveFailing
        expr: max by (node, drive) (local_volume_provisioner_drive_health{health="Failing"}) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A drive is failing
          description: >-
            The drive {{ $labels.drive }} on {{ $labels.node }} may soon lose its data.
            While it can be read, keep that with: kubectl localpv move drive/{{ $labels.drive }}
            See: kubectl localpv drives --node {{ $labels.node }} -o wide

      - alert: LocalVolumeDriveWorn
        expr: max by (node, drive) (local_volume_provisioner_drive_health{health="Worn"}) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: A drive nears the end of its rated endurance
          description: >-
            The drive {{ $labels.drive }} on {{ $labels.node }} still works, but is worn. Plan to replace it.
            To take its claims off it, run: kubectl localpv move drive/{{ $labels.drive }}
            See: kubectl localpv drives --node {{ $labels.node }} -o wide

      - alert: LocalVolumeDriveHot
        expr: max by (node, drive) (local_volume_provisioner_drive_health{health="Hot"}) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A drive's temperature is outside its limits
          description: >-
            The drive {{ $labels.drive }} on {{ $labels.node }} still works, but may slow down or age early. Check its cooling.
            See: kubectl localpv drives --node {{ $labels.node }} -o wide

      - alert: LocalVolumeDriveEraseFailing
        expr: max by (node, drive) (local_volume_provisioner_drive_erase_failures) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A retired drive cannot be erased
          description: >-
            The erase of {{ $labels.drive }} on {{ $labels.node }} keeps failing, so it may still have data.
            See: kubectl localpv drives --node {{ $labels.node }} -o wide

      - alert: LocalVolumeClassExhausted
        expr: >-
          max by (class) (local_volume_provisioner_volumes{state="available"}) == 0
          and max by (class) (local_volume_provisioner_volumes) > 0
          unless on (class) local_volume_provisioner_pool_size_bytes
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: A class has no free local volume
          description: >-
            No node has a free volume of class {{ $labels.class }}, so a new claim would stay Pending.
            See: kubectl localpv capacity

      - alert: LocalVolumePoolsNearlyFull
        expr: >-
          (sum by (class) (local_volume_provisioner_pool_free_bytes)
          + sum by (class) (local_volume_provisioner_pool_zeroing_bytes))
          / sum by (class) (local_volume_provisioner_pool_size_bytes) < 0.05
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: A class has almost no room for new volumes
          description: >-
            The pools of class {{ $labels.class }} have under 5% free, so a new claim may stay Pending, and a volume
            may be unable to grow. See: kubectl localpv capacity

      - alert: LocalVolumeConfigRejected
        expr: min by (namespace, app_kubernetes_io_instance) (local_volume_provisioner_config_valid) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The local volume agents rejected their configuration
          description: >-
            The agents of {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }} run on their last good
            configuration, and one that restarts will not come up. Their log names the key and the line.

      # A program that is down exports nothing, so its target stands in for it with a 0.
      - alert: LocalVolumeAgentNoLeader
        expr: >-
          max by (namespace, app_kubernetes_io_instance, node) (
            local_volume_provisioner_leader
            or 0 * up{app_kubernetes_io_part_of="local-volume-provisioner", app_kubernetes_io_component="agent"}
          ) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A node has no acting local volume agent
          description: >-
            No agent of {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }} leads on {{ $labels.node }},
            so its disks are neither published nor wiped.

  - name: local-volume-node-cleanup
    rules:
      - alert: LocalVolumeCleanupPaused
        expr: max by (namespace, app_kubernetes_io_instance) (local_volume_node_cleanup_paused) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Too many Nodes are missing at once, so cleanup has stopped
          description: >-
            The cleanup controller of {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }} deletes no
            claims until the Nodes return or you approve. See: kubectl localpv approve-cleanup -h

      - alert: LocalVolumeCleanupNoLeader
        expr: >-
          max by (namespace, app_kubernetes_io_instance) (
            local_volume_node_cleanup_leader
            or 0 * up{app_kubernetes_io_part_of="local-volume-provisioner", app_kubernetes_io_component="cleanup"}
          ) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: No cleanup controller is acting
          description: >-
            No cleanup controller of {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }} leads, so pods
            whose Node was deleted stay Pending.

      - alert: LocalVolumeReplacementsPaused
        expr: max by (namespace, app_kubernetes_io_instance) (local_volume_node_cleanup_replacements_paused) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Too many drives died at once, so their claims are not replaced
          description: >-
            The cleanup controller of {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }} leaves claims on
            dead drives ({{ $value }}), since something else may be at fault. See: kubectl localpv list --state unhealthy

      - alert: LocalVolumeDuplicated
        expr: max by (namespace, app_kubernetes_io_instance) (local_volume_node_cleanup_duplicate_volumes) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Two PVs stand for one disk
          description: >-
            The cleanup controller of {{ $labels.namespace }}/{{ $labels.app_kubernetes_io_instance }} sees PVs with the
            same node and path, so two claims can get one disk.
            See: kubectl get events -A --field-selector reason=DuplicateVolume

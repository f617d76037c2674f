# GKE Standard: node pools made with --local-nvme-ssd-block. Each Local SSD becomes a volume, formatted on first use.
# No priority class is set, since GKE admits the system ones only in a namespace that has a quota for them.
classes:
  - name: local-nvme
    hostDir: /mnt/disks/local-nvme  # most of Container-Optimized OS is read-only, but not /mnt/disks
    fsType: ext4
    deviceSelector:
      paths: [/dev/disk/by-id/google-local-nvme-ssd-*]
    storageClass: true
nodeSelector:
  cloud.google.com/gke-local-nvme-ssd: "true"
nodeRestriction:
  enabled: true  # needs Kubernetes 1.30

# Here a deleted Node takes its disks with it, so its claims can go. Read docs/cleanup.md before you enable this.
cleanup:
  enabled: false
  storageClassNames: [local-nvme]

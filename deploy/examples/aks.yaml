# AKS: each local NVMe disk, as the L series has, becomes a volume, which the kubelet formats on first use.
# Managed disks have another model name.
classes:
  - name: local-nvme
    hostDir: /var/local-nvme  # Azure mounts a temporary disk on /mnt
    fsType: ext4
    deviceSelector:
      models: [Microsoft NVMe Direct Disk, Microsoft NVMe Direct Disk v2]
    storageClass: true
priorityClassName: system-node-critical
nodeRestriction:
  enabled: true  # needs Kubernetes 1.30

# Here a deleted Node takes its disks with it, so its claims can go. Read docs/cleanup.md before you enable this.
cleanup:
  enabled: false
  storageClassNames: [local-nvme]

# AKS: a node's local NVMe disks, as the L series has, are striped into one volume, which the kubelet formats.
# Managed disks have another model name.
classes:
  - name: local-nvme
    hostDir: /var/local-nvme  # Azure mounts a temporary disk on /mnt
    fsType: ext4
    deviceSelector:
      models: [Microsoft NVMe Direct Disk, Microsoft NVMe Direct Disk v2]
    unknownData: Wipe  # A new drive may read as noise. One with a filesystem or any other signature is still left alone.
    prepare:  # Remove this for one volume on each drive, or add slices or encrypt; see docs/prepare.md.
      stripe: true
    storageClass: true
priorityClassName: system-node-critical

# Here a deleted Node takes its disks with it, so its claims can go. Read docs/cleanup.md before you enable this.
cleanup:
  enabled: false
  storageClassNames: [local-nvme]

# EKS: a node's NVMe instance stores are striped into one volume, which the kubelet formats. EBS has another model name.
# The node must leave them alone: no instanceStorePolicy in Karpenter, and no localStorage strategy in nodeadm.
classes:
  - name: local-nvme
    hostDir: /mnt/local-nvme
    fsType: ext4
    deviceSelector:
      models: [Amazon EC2 NVMe Instance Storage]
    unknownData: Wipe  # A new drive may read as noise. One with a filesystem or any other signature is still left alone.
    prepare:  # Remove this for one volume on each drive, or add slices or encrypt; see docs/prepare.md.
      stripe: true
    storageClass: true
priorityClassName: system-node-critical

# Here a deleted Node takes its disks with it, so its claims can go. Read docs/cleanup.md before you enable this.
cleanup:
  enabled: false
  storageClassNames: [local-nvme]

# GKE Standard: node pools made with --local-nvme-ssd-block. A node's Local SSDs are striped into one volume.
# No priority class is set, since GKE admits the system ones only in a namespace that has a quota for them.
classes:
  - name: local-nvme
    hostDir: /mnt/disks/local-nvme  # most of Container-Optimized OS is read-only, but not /mnt/disks
    fsType: ext4
    deviceSelector:
      paths: [/dev/disk/by-id/google-local-nvme-ssd-*]
    unknownData: Wipe  # A new drive may read as noise. One with a filesystem or any other signature is still left alone.
    prepare:  # Remove this for one volume on each drive, or add slices or encrypt; see docs/prepare.md.
      stripe: true
    storageClass: true
nodeSelector:
  cloud.google.com/gke-local-nvme-ssd: "true"

# Here a deleted Node takes its disks with it, so its claims can go. Read docs/cleanup.md before you enable this.
cleanup:
  enabled: false
  storageClassNames: [local-nvme]

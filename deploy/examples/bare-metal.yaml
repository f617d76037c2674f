# Servers whose disks you prepare: mount filesystems under /mnt/disks, and link raw devices into /mnt/devices.
# Such disks outlive a reinstall of the node and its ledger, so one that turns up with data is held, not offered.
classes:
  - name: local-disks
    hostDir: /mnt/disks
    unknownData: Hold
    storageClass: true
  - name: local-devices
    hostDir: /mnt/devices
    volumeMode: Block
    unknownData: Hold
    storageClass: true
priorityClassName: system-node-critical
nodeRestriction:
  enabled: true  # needs Kubernetes 1.30

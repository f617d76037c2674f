# Servers whose disks you prepare: mount filesystems under /mnt/disks, and link raw devices into /mnt/devices.
# With wipeAfter, kubectl localpv restore can bring a deleted claim back for a day, and its volume is not reused sooner.
classes:
  - name: local-disks
    hostDir: /mnt/disks
    storageClass: true
    wipeAfter: 24h
  - name: local-devices
    hostDir: /mnt/devices
    volumeMode: Block
    storageClass: true
    wipeAfter: 24h
priorityClassName: system-node-critical

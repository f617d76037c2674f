# Servers whose disks you prepare: mount filesystems under /mnt/disks, and link raw devices into /mnt/devices.
classes:
  - name: local-disks
    hostDir: /mnt/disks
    storageClass: true
  - name: local-devices
    hostDir: /mnt/devices
    volumeMode: Block
    storageClass: true
priorityClassName: system-node-critical

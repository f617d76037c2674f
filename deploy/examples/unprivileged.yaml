# Mounted filesystems only, from a container that is not privileged and sees none of the node's devices.
privileged: false
mountDevVolume: false
classes:
  - name: local-disks
    hostDir: /mnt/disks
    storageClass: true

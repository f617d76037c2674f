"""local-volume-provisioner: publishes and wipes the disks of one node."""

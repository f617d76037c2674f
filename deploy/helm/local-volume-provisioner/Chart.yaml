apiVersion: v2
name: local-volume-provisioner
description: Publishes a node's own disks as PersistentVolumes, and wipes them between claims
type: application
version: 0.3.0
appVersion: 0.3.0
keywords: [storage, local-volumes, persistent-volumes]

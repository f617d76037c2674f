# Copied from the chart by hack/manifests.sh.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: localdrives.local-volume-provisioner.internal
  # Deleting the CRD would delete every LocalDrive, of every release. These keep a GitOps controller from doing that.
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: local-volume-provisioner.internal
  scope: Cluster
  names:
    kind: LocalDrive
    listKind: LocalDriveList
    plural: localdrives
    singular: localdrive
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .status.node}
        - {name: Device, type: string, jsonPath: .status.device}
        - {name: Size, type: string, jsonPath: .status.size}
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Health, type: string, jsonPath: '.status.conditions[?(@.type=="Healthy")].reason'}
        - {name: Model, type: string, jsonPath: .status.model}
        - {name: Serial, type: string, jsonPath: .status.serial, priority: 1}
        - {name: Volumes, type: string, jsonPath: .status.volumes, priority: 1}
        - {name: Reason, type: string, jsonPath: .status.reason, priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A drive of one node. That node's agent makes the object, and makes it again if it is deleted.
          type: object
          properties:
            spec:
              description: What an operator asks for, usually through kubectl localpv.
              type: object
              default: {}
              properties:
                cordoned:
                  description: Offer none of its volumes. Those that are bound stay.
                  type: boolean
                retire:
                  description: Cordon it, and report the state Retired once no claim or kept data is left on it.
                  type: boolean
                erase:
                  description: Set it to status.token, together with retire, to erase the drive once nothing is left on it.
                  type: string
                forget:
                  description: Set it to status.token to drop a missing or retired drive from the inventory.
                  type: string
            status:
              type: object
              properties:
                node: {type: string}
                device: {type: string, description: "Its node under /dev, or the last one that it had."}
                model: {type: string}
                serial: {type: string}
                sizeBytes: {type: integer, format: int64}
                size: {type: string, description: "The same, rounded."}
                state: {type: string, description: "Unused, Serving, Cordoned, Retiring, Erasing, Retired or Missing."}
                reason: {type: string, description: "Why it is unused, or what it waits for."}
                conditions:
                  description: The condition Healthy, whose reason is Healthy, Worn, Hot, Failing or Unknown.
                  type: array
                  items:
                    type: object
                    required: [type]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                served: {type: boolean, description: "The agent serves it, or once did. No other drive is ever erased."}
                classes: {type: array, items: {type: string}}
                volumes: {type: array, items: {type: string}, description: "The names of its PVs."}
                withdrawnVolumes:
                  description: The names that its other volumes last had as PVs.
                  type: array
                  items: {type: string}
                claims: {type: array, items: {type: string}, description: "The claims on it, as namespace/name."}
                token: {type: string, description: "It changes each time that the drive goes into service."}
                observedGeneration: {type: integer, format: int64}
                erasure:
                  description: The last finished erase, until the drive goes back into service.
                  type: object
                  properties:
                    token: {type: string}
                    serial: {type: string}
                    method: {type: string}
                    bytesVerified: {type: integer, format: int64}
                    time: {type: string}
                    scope: {type: string, description: "WholeDrive, or Partitions if the drive also carries something else."}
                    partitions: {type: array, items: {type: string}}

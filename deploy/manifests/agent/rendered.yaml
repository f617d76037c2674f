# Rendered from the chart by hack/manifests.sh. Change it with a kustomization of your own.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "local-volumes"
  namespace: "local-volumes"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "local-volumes-node-clusterrole"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
rules:
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list, watch]
  - apiGroups: [local-volume-provisioner.internal]
    resources: [localdrives]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [local-volume-provisioner.internal]
    resources: [localdrives/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "local-volumes-node-binding"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: "local-volumes-node-clusterrole"
subjects:
  - kind: ServiceAccount
    name: "local-volumes"
    namespace: "local-volumes"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "local-volumes"
  namespace: "local-volumes"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "local-volumes"
  namespace: "local-volumes"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: "local-volumes"
subjects:
  - kind: ServiceAccount
    name: "local-volumes"
    namespace: "local-volumes"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: local-volumes-config
  namespace: "local-volumes"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
data:
  storageClassMap: |
    local-devices:
      hostDir: /mnt/devices
      mountDir: /mnt/devices
      unknownData: Hold
      volumeMode: Block
    local-disks:
      hostDir: /mnt/disks
      mountDir: /mnt/disks
      unknownData: Hold
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: "local-disks"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
provisioner: "kubernetes.io/no-provisioner"
reclaimPolicy: Delete
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: "local-devices"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
provisioner: "kubernetes.io/no-provisioner"
reclaimPolicy: Delete
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "local-volumes"
  namespace: "local-volumes"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: "local-static-provisioner"
      app.kubernetes.io/instance: "local-volumes"
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 1
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/component: agent
        app.kubernetes.io/instance: local-volumes
        app.kubernetes.io/name: local-static-provisioner
        app.kubernetes.io/part-of: local-volume-provisioner
      annotations:
        prometheus.io/path: /metrics
        prometheus.io/port: "8080"
        prometheus.io/scrape: "true"
    spec:
      serviceAccountName: "local-volumes"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - key: sig-storage-local-static-provisioner/agent-not-ready
          operator: Exists
      priorityClassName: system-node-critical
      containers:
        - name: provisioner
          image: "local-volume-provisioner:v0.2.0"
          args:
            - --leader-elect-resource-name=local-volumes-agent
          env:
            - name: MY_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: MY_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: JOB_CONTAINER_IMAGE
              value: "local-volume-provisioner:v0.2.0"
            - name: JOB_SERVICE_ACCOUNT
              value: "local-volumes"
            - name: JOB_STATE_HOST_DIR
              value: "/var/lib/local-volume-provisioner/local-volumes/local-volumes"
          ports:
            - name: metrics
              containerPort: 8080
          livenessProbe:
            failureThreshold: 3
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            failureThreshold: 3
            httpGet:
              path: /ready
              port: metrics
            periodSeconds: 10
            timeoutSeconds: 5
          startupProbe:
            failureThreshold: 90
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            privileged: true
          volumeMounts:
            - name: provisioner-config
              mountPath: /etc/provisioner/config
              readOnly: true
            - name: provisioner-state
              mountPath: /var/lib/local-volume-provisioner
            - name: provisioner-dev
              mountPath: /dev
            - name: disks-70281d1f7f
              mountPath: "/mnt/devices"
              mountPropagation: HostToContainer
            - name: disks-5803fadd94
              mountPath: "/mnt/disks"
              mountPropagation: HostToContainer
      volumes:
        - name: provisioner-config
          configMap:
            name: local-volumes-config
        - name: provisioner-state
          hostPath:
            path: "/var/lib/local-volume-provisioner/local-volumes/local-volumes"
            type: DirectoryOrCreate
        - name: provisioner-dev
          hostPath:
            path: /dev
        - name: disks-70281d1f7f
          hostPath:
            path: "/mnt/devices"
            type: DirectoryOrCreate
        - name: disks-5803fadd94
          hostPath:
            path: "/mnt/disks"
            type: DirectoryOrCreate

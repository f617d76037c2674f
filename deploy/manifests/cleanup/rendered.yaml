# Rendered from the chart by hack/manifests.sh. Change it with a kustomization of your own.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "local-volumes-cleanup"
  namespace: "local-volumes"
  labels:
    app.kubernetes.io/component: cleanup
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner-cleanup
    app.kubernetes.io/part-of: local-volume-provisioner
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "local-volumes-cleanup"
  labels:
    app.kubernetes.io/component: cleanup
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner-cleanup
    app.kubernetes.io/part-of: local-volume-provisioner
rules:
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, delete]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [karpenter.sh]
    resources: [nodeclaims]
    verbs: [list, watch]
  - apiGroups: [cluster.x-k8s.io, machine.openshift.io]
    resources: [machines]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "local-volumes-cleanup"
  labels:
    app.kubernetes.io/component: cleanup
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner-cleanup
    app.kubernetes.io/part-of: local-volume-provisioner
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: "local-volumes-cleanup"
subjects:
  - kind: ServiceAccount
    name: "local-volumes-cleanup"
    namespace: "local-volumes"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "local-volumes-cleanup"
  namespace: "local-volumes"
  labels:
    app.kubernetes.io/component: cleanup
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner-cleanup
    app.kubernetes.io/part-of: local-volume-provisioner
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [local-volumes-cleanup]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "local-volumes-cleanup"
  namespace: "local-volumes"
  labels:
    app.kubernetes.io/component: cleanup
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner-cleanup
    app.kubernetes.io/part-of: local-volume-provisioner
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: "local-volumes-cleanup"
subjects:
  - kind: ServiceAccount
    name: "local-volumes-cleanup"
    namespace: "local-volumes"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: local-volumes-cleanup
  namespace: "local-volumes"
  labels:
    app.kubernetes.io/component: cleanup
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner-cleanup
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: local-static-provisioner-cleanup
      app.kubernetes.io/instance: "local-volumes"
  template:
    metadata:
      labels:
        app.kubernetes.io/component: cleanup
        app.kubernetes.io/instance: local-volumes
        app.kubernetes.io/name: local-static-provisioner-cleanup
        app.kubernetes.io/part-of: local-volume-provisioner
      annotations:
        prometheus.io/path: /metrics
        prometheus.io/port: "8080"
        prometheus.io/scrape: "true"
    spec:
      serviceAccountName: "local-volumes-cleanup"
      nodeSelector:
        kubernetes.io/os: linux
      securityContext:
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: local-static-provisioner-cleanup
                    app.kubernetes.io/instance: "local-volumes"
      containers:
        - name: cleanup
          image: "local-volume-node-cleanup:v0.3.0"
          args:
            - --leader-elect-resource-name=local-volumes-cleanup
            - --storageclass-names=local-disks,local-devices
            - --pvc-deletion-delay=60s
            - --max-missing-fraction=0.5
          env:
            - name: MY_NAMESPACE
              valueFrom:
                fieldRef:
                  apiVersion: v1
                  fieldPath: metadata.namespace
          ports:
            - name: metrics
              containerPort: 8080
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 10m
              memory: 96Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]

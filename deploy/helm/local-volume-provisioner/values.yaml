# docs/chart.md in the source tree describes every value.

# Where you pushed the two images, without their names.
registry: ""
# A template, as cleanup.image is.
image: "{{ with .Values.registry }}{{ . }}/{{ end }}local-volume-provisioner:v{{ .Chart.AppVersion }}"
imagePullPolicy: ""
imagePullSecrets: []

# The agent's configuration. It is reloaded live, so only a new set of folders restarts the pods.

# The default is that of the local-static-provisioner chart, so that a release which relied on it keeps its volumes.
classes:
  - name: fast-disks
    hostDir: /mnt/fast-disks
    fsType: ext4
    blockCleanerCommand: [/scripts/shred.sh, "2"]
nodeLabels: []
labelsForPV: {}
setPVOwnerRef: false
useNodeNameOnly: false
useJobForCleaning: false
jobTolerations: []
removeNodeNotReadyTaint: false
provisionerNotReadyNodeTaintKey: sig-storage-local-static-provisioner/agent-not-ready
minResyncPeriod: ""

# The agent's pods.

# The host folder of the ledger; a template. It must outlive the pods, and no two releases may share it.
stateDir: /var/lib/local-volume-provisioner/{{ .Release.Namespace }}/{{ .Release.Name }}
# With false, the agent gets only the capabilities that emptying a filesystem takes, and can open no device.
privileged: true
securityContext: {}
mountDevVolume: true
hostPID: false
extraArgs: []
kubeConfigEnv: ""
# No limits: cleaners run in this container, and a custom one that is killed starts over.
resources:
  requests:
    cpu: 10m
    memory: 64Mi
# A probe that names no handler asks /healthz, or /ready for readiness. Null removes a probe.
startupProbe:
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 90
livenessProbe:
  periodSeconds: 30
  timeoutSeconds: 5
  failureThreshold: 3
readinessProbe:
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 3
# No surge: while local-static-provisioner is being replaced, its pod must stop before this one starts.
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 1
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podAnnotations: {}
podLabels: {}
initContainers: []
additionalVolumes: []
additionalVolumeMounts: []

# Names and permissions.

nameOverride: ""
fullnameOverride: ""
rbac:
  create: true
  extraRules: []
serviceAccount:
  create: true
  name: ""
# Admission policies that keep each agent's token from writing to what belongs to other nodes. See docs/permissions.md.
nodeRestriction:
  # With auto, it is on wherever it can be, which takes Kubernetes 1.30. With true, it is required, and stricter.
  enabled: auto
  # Which hostname a new PV may be pinned to. With false, its Node's name. With true, its Node's hostname label, at a
  # cost that grows with the cluster. With auto, any hostname, unless enabled is true.
  lookUpHostnames: auto
  # Set it to false if you change the classes in the ConfigMap after Helm has rendered it.
  checkClasses: true

# The controller that deletes the claims and PVs of deleted Nodes. Read docs/cleanup.md before you enable it.
# It also runs for a class with prepare.onDemand, and then deletes nothing unless it is enabled.
cleanup:
  enabled: false
  # Only claims of these classes are ever deleted. At least one is required.
  storageClassNames: []
  pvcDeletionDelay: 60s
  maxMissingFraction: 0.5
  nodeIdentityLabels: []
  deleteStuckPods: false
  # Also delete a claim whose drive has been dead for this long, such as 30m.
  replaceDeadAfter: ""
  dryRun: false
  extraArgs: []
  image: "{{ with .Values.registry }}{{ . }}/{{ end }}local-volume-node-cleanup:v{{ .Chart.AppVersion }}"
  replicas: 2
  # No limits: its memory grows with the number of Nodes, PVs and claims.
  resources:
    requests:
      cpu: 10m
      memory: 96Mi
  nodeSelector: {}
  tolerations: []
  # When empty, the replicas prefer different nodes.
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile:
      type: RuntimeDefault
  serviceAccount:
    create: true
    name: ""

# Monitoring. The ServiceMonitor and the PrometheusRule are left out where Helm sees that the cluster lacks their CRDs.

scrapeAnnotations: true
serviceMonitor:
  enabled: false
  interval: 10s
  namespace: ""
  additionalLabels: {}
  relabelings: []
prometheusRule:
  enabled: false
  namespace: ""
  additionalLabels: {}
  disabledAlerts: []
grafanaDashboard:
  enabled: false
  namespace: ""
  additionalLabels:
    grafana_dashboard: "1"

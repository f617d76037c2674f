{{/* A duration of zero, however it is written, is off. */}}
{{- define "lvp.cleanup.replacesDead" -}}
{{ if regexMatch "[1-9]" (.Values.cleanup.replaceDeadAfter | default "") }}true{{ end }}
{{- end }}

{{- define "lvp.cleanup.onDemandRules" -}}
- apiGroups: [""]
  resources: [persistentvolumeclaims, nodes]
  verbs: [list, watch, patch]
- apiGroups: [""]
  resources: [persistentvolumes]
  verbs: [get]
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
- apiGroups: [storage.k8s.io]
  resources: [storageclasses]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- end }}

{{- define "lvp.cleanup.clusterRules" -}}
{{- if .Values.cleanup.enabled }}{{ include "lvp.cleanup.deletingRules" . }}{{ end }}
{{- if include "lvp.onDemandClasses" . }}
{{ include "lvp.cleanup.onDemandRules" . }}
{{- end }}
{{- end }}

{{- define "lvp.cleanup.deletingRules" -}}
{{- $delete := .Values.cleanup.dryRun | ternary "" ", delete" -}}
- apiGroups: [""]
  resources: [persistentvolumes]
  verbs: [get, list, watch{{ if $delete }}, patch{{ end }}{{ $delete }}]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get, list, watch{{ $delete }}]
{{- if include "lvp.cleanup.replacesDead" . }}
- apiGroups: [apps]
  resources: [statefulsets]
  verbs: [list]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [list]
{{- end }}
{{- if or .Values.cleanup.deleteStuckPods (include "lvp.cleanup.replacesDead" .) }}
- apiGroups: [""]
  resources: [pods]
  verbs: [list{{ $delete }}]
{{- end }}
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
{{- end }}

{{- define "lvp.cleanup.namespaceRules" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "lvp.cleanup.name" . }}]
  verbs: [get, update]
{{- if include "lvp.onDemandClasses" . }}
- apiGroups: [storage.k8s.io]
  resources: [csistoragecapacities]
  verbs: [list, watch, create, delete]
{{- end }}
{{- end }}

{{- if include "lvp.cleanup.runs" . }}
{{- if .Values.cleanup.serviceAccount.create }}
{{- include "lvp.account" (list . "cleanup") }}
{{- end }}
{{- if .Values.rbac.create }}
{{- $name := include "lvp.cleanup.name" . }}
{{- include "lvp.grant" (dict "root" . "component" "cleanup" "kind" "ClusterRole"
      "name" $name "rules" (include "lvp.cleanup.clusterRules" .)) }}
{{- include "lvp.grant" (dict "root" . "component" "cleanup" "kind" "Role"
      "name" $name "rules" (include "lvp.cleanup.namespaceRules" .)) }}
{{- end }}
{{- end }}

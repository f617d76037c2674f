{{- define "lvp.keepsRecoveryKey" -}}
{{- range .Values.classes }}
{{- if and (.prepare).encrypt (dig "recoveryKey" true (.prepare | default dict)) }}true{{ end }}
{{- end }}
{{- end }}

{{- define "lvp.agent.clusterRules" -}}
- apiGroups: [""]
  resources: [persistentvolumes]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get{{ if include "lvp.onDemandClasses" . }}, list, watch{{ end }}]
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, watch{{ if or .Values.removeNodeNotReadyTaint (include "lvp.onDemandClasses" .) }}, patch{{ end }}]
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
{{- if include "lvp.restricted" . }}
# No such resource exists. The admission policies recognize a renamed account by this rule.
- apiGroups: [local-volume-provisioner.internal]
  resources: [noderestrictions]
  resourceNames: [{{ include "lvp.agent.name" . | quote }}]
  verbs: [obey]
{{- end }}
{{- with .Values.rbac.extraRules }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "lvp.agent.namespaceRules" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, create, update]
{{- if .Values.useJobForCleaning }}
- apiGroups: [batch]
  resources: [jobs]
  verbs: [get, list, watch, create, delete]
- apiGroups: [""]
  resources: [pods, events]
  verbs: [list]
{{- end }}
{{- if include "lvp.keepsRecoveryKey" . }}
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ include "lvp.recoveryKey.name" . }}]
  verbs: [get]
{{- end }}
{{- end }}

{{- if .Values.serviceAccount.create }}
{{- include "lvp.account" (list . "agent") }}
{{- end }}
{{- if .Values.rbac.create }}
{{- $name := include "lvp.agent.name" . }}
{{- include "lvp.grant" (dict "root" . "component" "agent" "kind" "ClusterRole"
      "name" (print $name "-node-clusterrole") "binding" (print $name "-node-binding")
      "rules" (include "lvp.agent.clusterRules" .)) }}
{{- include "lvp.grant" (dict "root" . "component" "agent" "kind" "Role"
      "name" $name "rules" (include "lvp.agent.namespaceRules" .)) }}
{{- end }}

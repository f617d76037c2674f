{{/* A role and its binding. Takes a dict: root, component, kind (Role or ClusterRole), name, binding, rules (YAML). */}}
{{- define "lvp.grant" }}
{{- $namespace := .root.Release.Namespace | quote }}
{{- $labels := include "lvp.labels" (list .root .component) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}
metadata:
  name: {{ quote .name }}
  {{- if eq .kind "Role" }}
  namespace: {{ $namespace }}
  {{- end }}
  labels: {{- $labels | nindent 4 }}
rules: {{- .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata:
  name: {{ .binding | default .name | quote }}
  {{- if eq .kind "Role" }}
  namespace: {{ $namespace }}
  {{- end }}
  labels: {{- $labels | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ .kind }}
  name: {{ quote .name }}
subjects:
  - kind: ServiceAccount
    name: {{ include (printf "lvp.%s.account" .component) .root | quote }}
    namespace: {{ $namespace }}
{{- end }}

{{/* Takes (list ROOT COMPONENT). */}}
{{- define "lvp.account" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include (printf "lvp.%s.account" (last .)) (first .) | quote }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels: {{- include "lvp.labels" . | nindent 4 }}
{{- end }}

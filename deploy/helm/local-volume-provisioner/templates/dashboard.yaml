{{- $values := .Values.grafanaDashboard }}
{{- if $values.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "lvp.agent.name" . }}-dashboard
  namespace: {{ $values.namespace | default .Release.Namespace | quote }}
  labels: {{- include "lvp.labels" (list . "agent" $values.additionalLabels) | nindent 4 }}
data:
  local-volumes.json: | {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}

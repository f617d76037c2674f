{{- $values := .Values.prometheusRule }}
{{- if $values.enabled }}
{{- $disabled := $values.disabledAlerts | default list }}
{{- $known := list }}
{{- $groups := list }}
{{- range (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $rules := list }}
{{- range .rules }}
{{- $known = append $known .alert }}
{{- if not (has .alert $disabled) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
{{- if $rules }}
{{- $groups = append $groups (set . "rules" $rules) }}
{{- end }}
{{- end }}
{{- range $disabled }}
{{- if not (has . $known) }}
{{- fail (printf "prometheusRule.disabledAlerts: there is no alert %q; choose from %s" . (join ", " $known)) }}
{{- end }}
{{- end }}
{{- if include "lvp.hasMonitoring" (list . "PrometheusRule") -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "lvp.agent.name" . | quote }}
  namespace: {{ $values.namespace | default .Release.Namespace | quote }}
  labels: {{- include "lvp.labels" (list . "agent" $values.additionalLabels) | nindent 4 }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- end }}

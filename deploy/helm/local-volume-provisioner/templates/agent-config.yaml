{{- $classes := dict }}
{{- range .Values.classes }}
{{- $settings := dict "mountDir" .hostDir }}
{{- range $key, $value := omit . "name" "storageClass" "allowedTopologies" }}
{{- if and $value (hasSuffix "CleanerCommand" $key) }}
{{- $words := list }}
{{- range $value }}
{{- $words = append $words (include "lvp.text" .) }}
{{- end }}
{{- $_ := set $settings $key $words }}
{{- else if and $value (eq $key "labels") }}
{{- $_ := set $settings $key (include "lvp.textMap" $value | fromYaml) }}
{{- else if and $value (eq $key "moreFolders") }}
{{- $folders := deepCopy $value }}
{{- range $folder := $folders }}
{{- with .labels }}
{{- $_ := set $folder "labels" (include "lvp.textMap" . | fromYaml) }}
{{- end }}
{{- end }}
{{- $_ := set $settings $key $folders }}
{{- else if and $value (eq $key "topFolder") }}
{{- $_ := set $settings $key (include "lvp.textMap" $value | fromYaml) }}
{{- else if or $value (kindIs "bool" $value) (and (has $key (list "deviceSelector" "prepare")) (kindIs "map" $value)) }}
{{- $_ := set $settings $key $value }}
{{- end }}
{{- end }}
{{- $_ := set $classes .name $settings }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "lvp.agent.name" . }}-config
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lvp.labels" (list . "agent") | nindent 4 }}
data:
  storageClassMap: | {{- toYaml $classes | nindent 4 }}
  {{- with .Values.nodeLabels }}
  nodeLabelsForPV: | {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with .Values.labelsForPV }}
  labelsForPV: | {{- include "lvp.textMap" . | nindent 4 }}
  {{- end }}
  {{- range list "setPVOwnerRef" "useNodeNameOnly" "useJobForCleaning" "removeNodeNotReadyTaint" }}
  {{- if get $.Values . }}
  {{ . }}: "true"
  {{- end }}
  {{- end }}
  {{- if .Values.useJobForCleaning }}
  {{- $tolerations := include "lvp.agent.tolerations" . | fromYamlArray }}
  jobTolerations: | {{- concat $tolerations (.Values.jobTolerations | default list) | default list | toYaml | nindent 4 }}
  {{- end }}
  {{- if .Values.removeNodeNotReadyTaint }}
  provisionerNotReadyNodeTaintKey: {{ quote .Values.provisionerNotReadyNodeTaintKey }}
  {{- end }}
  {{- with .Values.minResyncPeriod }}
  minResyncPeriod: {{ quote . }}
  {{- end }}

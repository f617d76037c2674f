{{/*
The default name, and the way that the full name derives from it, are those of the local-static-provisioner chart.
They fix the DaemonSet's name and its immutable selector, so an upgrade from that chart depends on them.
*/}}
{{- define "lvp.name" -}}
{{ .Values.nameOverride | default "local-static-provisioner" | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "lvp.agent.name" -}}
{{- $base := .Values.nameOverride | default "local-static-provisioner" }}
{{- $derived := contains $base .Release.Name | ternary .Release.Name (print .Release.Name "-" $base) }}
{{- .Values.fullnameOverride | default $derived | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "lvp.cleanup.name" -}}
{{ include "lvp.agent.name" . | trunc 55 | trimSuffix "-" }}-cleanup
{{- end }}

{{- define "lvp.agent.account" -}}
{{- $account := .Values.serviceAccount }}
{{- $account.name | default ($account.create | ternary (include "lvp.agent.name" .) "default") }}
{{- end }}

{{- define "lvp.cleanup.account" -}}
{{ .Values.cleanup.serviceAccount.name | default (include "lvp.cleanup.name" .) }}
{{- end }}

{{/* The agent makes this Secret. It must outlive the release, so the chart never renders it. */}}
{{- define "lvp.recoveryKey.name" -}}
local-volume-provisioner-recovery-key
{{- end }}

{{- define "lvp.agent.selector" -}}
app.kubernetes.io/name: {{ include "lvp.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* A name of its own, or the DaemonSet would select the controller's pods. */}}
{{- define "lvp.cleanup.selector" -}}
app.kubernetes.io/name: {{ include "lvp.name" . | trunc 55 | trimSuffix "-" }}-cleanup
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list ROOT COMPONENT). The alerts find a program that is down by these labels. */}}
{{- define "lvp.identity" -}}
{{ include (printf "lvp.%s.selector" (last .)) (first .) }}
app.kubernetes.io/component: {{ last . }}
app.kubernetes.io/part-of: local-volume-provisioner
{{- end }}

{{/* Takes (list ROOT COMPONENT), or (list ROOT COMPONENT MORE_LABELS). */}}
{{- define "lvp.labels" -}}
{{- $root := first . }}
{{- $labels := include "lvp.identity" (slice . 0 2) | fromYaml }}
{{- $_ := set $labels "app.kubernetes.io/managed-by" $root.Release.Service }}
{{- $_ := set $labels "helm.sh/chart" (print $root.Chart.Name "-" $root.Chart.Version | replace "+" "_" | trunc 63) }}
{{- range slice . 2 }}
{{- $labels = merge $labels (include "lvp.textMap" . | fromYaml) }}
{{- end }}
{{- toYaml $labels }}
{{- end }}

{{/* A scalar as text. toString would turn 1000000 into 1e+06. */}}
{{- define "lvp.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}

{{- define "lvp.textMap" -}}
{{- $texts := dict }}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}
{{- $_ := set $texts $key (include "lvp.text" $value) }}
{{- end }}
{{- end }}
{{- toYaml $texts }}
{{- end }}

{{/* The names of the classes that make volumes on demand, separated by commas. */}}
{{- define "lvp.onDemandClasses" -}}
{{- $names := list }}
{{- range .Values.classes }}
{{- if (.prepare).onDemand }}{{ $names = append $names .name }}{{ end }}
{{- end }}
{{- join "," $names }}
{{- end }}

{{/* Those classes need the controller too. It deletes nothing unless cleanup.enabled is set. */}}
{{- define "lvp.cleanup.runs" -}}
{{ if or .Values.cleanup.enabled (include "lvp.onDemandClasses" .) }}true{{ end }}
{{- end }}

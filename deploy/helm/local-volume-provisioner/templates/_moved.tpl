{{/*
A line for each value that is where early versions of the local-static-provisioner chart had it, with its place today.
The schema lets these through, because its own refusal could give no hint.
*/}}
{{- define "lvp.movedValues" -}}
{{- $noPolicies := "remove it; PodSecurityPolicies are gone, so label the namespace pod-security.kubernetes.io/enforce=privileged" }}
{{- $hostPaths := "use additionalVolumes and additionalVolumeMounts" }}
{{- $advice := dict
      "additionalHostPathVolumes" $hostPaths
      "configMapName" "remove it; the ConfigMap is named after fullnameOverride"
      "createNamespace" "remove it, and pass --create-namespace to helm"
      "name" "use fullnameOverride"
      "namespace" "remove it, and pass --namespace to helm"
      "podSecurityPolicy" $noPolicies }}
{{- range $section, $values := pick .Values "common" "daemonset" }}
{{- range $key, $value := $values }}
{{- if and (eq $key "serviceAccount") (kindIs "string" $value) }}
{{ $section }}.serviceAccount: move it to serviceAccount.name
{{- else if and (eq $key "rbac") (kindIs "bool" $value) }}
{{ $section }}.rbac: move it to rbac.create
{{- else if and (eq $key "rbac") (kindIs "map" $value) }}
{{- range $inner, $_ := $value }}
{{ $section }}.rbac.{{ $inner }}: {{ eq $inner "pspEnabled" | ternary $noPolicies (print "move it to rbac." $inner) }}
{{- end }}
{{- else if eq $key "image" }}
{{ $section }}.image: remove it, and set registry
{{- else }}
{{ $section }}.{{ $key }}: {{ get $advice $key | default (print "move it to the top level, as " $key) }}
{{- end }}
{{- end }}
{{- end }}
{{- if hasKey .Values.rbac "pspEnabled" }}
rbac.pspEnabled: {{ $noPolicies }}
{{- end }}
{{- if .Values.additionalHostPathVolumes }}
additionalHostPathVolumes: {{ $hostPaths }}
{{- end }}
{{- if .Values.prometheus }}
prometheus.operator: use serviceMonitor, with enabled, interval, namespace, and additionalLabels in place of selector
{{- end }}
{{- range $class := .Values.classes }}
{{- range $key, $_ := pick $class "reclaimPolicy" "isDefaultClass" "provisioner" "mountOptions" }}
class {{ quote $class.name }}: {{ $key }}: move it to storageClass.{{ $key }}
{{- end }}
{{- end }}
{{- end }}

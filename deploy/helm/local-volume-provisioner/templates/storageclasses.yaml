{{- $templateLabel := "cluster-autoscaler.kubernetes.io/template-node" }}
{{- range $class := .Values.classes }}
{{- $settings := kindIs "map" .storageClass | ternary .storageClass dict }}
{{- $labels := include "lvp.labels" (list $ "agent") }}
{{- $onDemand := (.prepare).onDemand | default false }}
{{- $provisioner := $settings.provisioner | default "kubernetes.io/no-provisioner" }}

{{- /* No CSI plugin runs. The CSIDriver only makes the scheduler heed CSIStorageCapacity objects. */}}
{{- if or $onDemand $settings.scaleUp }}
{{- if $settings.provisioner }}
{{- fail (printf "class %q: %s names the provisioner itself; remove storageClass.provisioner" .name ($onDemand | ternary "prepare.onDemand" "storageClass.scaleUp")) }}
{{- end }}
{{- /* A CSIDriver's name has at most 63 characters. */}}
{{- $provisioner = print (le (len .name) 29 | ternary .name (sha256sum .name | trunc 16)) ".local-volume-provisioner.internal" }}
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ quote $provisioner }}
  labels: {{- $labels | nindent 4 }}
spec:
  attachRequired: false
  storageCapacity: true
{{- end }}

{{- if .storageClass }}
{{- $topologies := .allowedTopologies }}
{{- if kindIs "string" $topologies }}
{{- $parsed := print "terms:" (tpl $topologies $ | trim | nindent 2) | fromYaml }}
{{- with $parsed.Error }}{{ fail (printf "class %q: allowedTopologies is not YAML: %s" $class.name .) }}{{ end }}
{{- $topologies = $parsed.terms }}
{{- end }}

{{- if $settings.scaleUp }}
{{- if not $onDemand }}
{{- /*
Helm makes the StorageClass before the CSIDriver. In between, the scheduler would pick a real Node for a waiting claim,
which then waits for a provisioner for ever. Topologies prevent that, and have no effect on PVs that exist.
*/}}
{{- $onTemplates := dict "key" $templateLabel "values" (list "true") }}
{{- $terms := list }}
{{- range $topologies | default (list dict) }}
{{- $terms = append $terms (dict "matchLabelExpressions" (append (.matchLabelExpressions | default list) $onTemplates)) }}
{{- end }}
{{- $topologies = $terms }}
{{- end }}
---
apiVersion: storage.k8s.io/v1
kind: CSIStorageCapacity
metadata:
  name: {{ quote $provisioner }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
storageClassName: {{ quote .name }}
nodeTopology:
  matchLabels:
    {{ $templateLabel }}: "true"
capacity: {{ include "lvp.text" ($settings.scaleUpMaxSize | default "1Pi") | quote }}
{{- else if $settings.scaleUpMaxSize }}
{{- fail (printf "class %q: storageClass.scaleUpMaxSize has no effect by itself; set storageClass.scaleUp to true" .name) }}
{{- end }}

{{- /* The server would refuse this too, but only once half of the upgrade is done. */}}
{{- with lookup "storage.k8s.io/v1" "StorageClass" "" .name }}
{{- if and (ne .provisioner $provisioner) (eq (dig "annotations" "meta.helm.sh/release-name" "" .metadata) $.Release.Name) }}
{{- fail (printf "class %q: a StorageClass cannot change its provisioner from %s to %s; run \"kubectl delete storageclass %s\", which leaves its PVs and claims alone, and try again" $class.name .provisioner $provisioner $class.name) }}
{{- end }}
{{- end }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ quote .name }}
  labels: {{- $labels | nindent 4 }}
  {{- if $settings.isDefaultClass }}
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
  {{- end }}
provisioner: {{ quote $provisioner }}
reclaimPolicy: {{ $settings.reclaimPolicy | default "Delete" }}
volumeBindingMode: WaitForFirstConsumer
{{- if dig "allowVolumeExpansion" $onDemand $settings }}
allowVolumeExpansion: true
{{- end }}
{{- with $settings.mountOptions }}
mountOptions: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $topologies }}
allowedTopologies: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

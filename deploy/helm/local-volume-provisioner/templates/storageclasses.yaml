{{- range .Values.classes }}
{{- if .storageClass }}
{{- $settings := kindIs "map" .storageClass | ternary .storageClass dict }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ quote .name }}
  labels: {{- include "lvp.labels" (list $ "agent") | nindent 4 }}
  {{- if $settings.isDefaultClass }}
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
  {{- end }}
provisioner: {{ $settings.provisioner | default "kubernetes.io/no-provisioner" | quote }}
reclaimPolicy: {{ $settings.reclaimPolicy | default "Delete" }}
volumeBindingMode: WaitForFirstConsumer
{{- if $settings.allowVolumeExpansion }}
allowVolumeExpansion: true
{{- end }}
{{- with $settings.mountOptions }}
mountOptions: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .allowedTopologies }}
allowedTopologies:
  {{- if kindIs "string" . }}
  {{- tpl . $ | trim | nindent 2 }}
  {{- else }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- $monitor := .Values.serviceMonitor }}
{{- if $monitor.enabled }}
{{- range $component := include "lvp.cleanup.runs" . | eq "true" | ternary (list "agent" "cleanup") (list "agent") }}
{{- $name := include (printf "lvp.%s.name" $component) $ | quote }}
{{- $selector := include (printf "lvp.%s.selector" $component) $ }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "lvp.labels" (list $ $component) | nindent 4 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    - name: metrics
      port: 8080
      targetPort: metrics
{{- if include "lvp.hasMonitoring" (list $ "ServiceMonitor") }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ $monitor.namespace | default $.Release.Namespace | quote }}
  labels: {{- include "lvp.labels" (list $ $component $monitor.additionalLabels) | nindent 4 }}
spec:
  namespaceSelector:
    matchNames: [{{ $.Release.Namespace | quote }}]
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  jobLabel: app.kubernetes.io/name
  podTargetLabels: [app.kubernetes.io/instance, app.kubernetes.io/component, app.kubernetes.io/part-of]
  endpoints:
    - port: metrics
      {{- with $monitor.interval }}
      interval: {{ quote . }}
      {{- end }}
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        {{- with $monitor.relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- if include "lvp.cleanup.runs" . }}
{{- $values := .Values.cleanup }}
{{- $name := include "lvp.cleanup.name" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lvp.labels" (list . "cleanup") | nindent 4 }}
spec:
  replicas: {{ $values.replicas }}
  selector:
    matchLabels: {{- include "lvp.cleanup.selector" . | nindent 6 }}
  template:
    metadata: {{- include "lvp.podMetadata" (list . "cleanup" $values) | nindent 6 }}
    spec:
      serviceAccountName: {{ include "lvp.cleanup.account" . | quote }}
      nodeSelector: {{- include "lvp.nodeSelector" $values.nodeSelector | nindent 8 }}
      {{- $optional := pick $values "affinity" "priorityClassName" "tolerations" }}
      {{- $_ := set $optional "imagePullSecrets" .Values.imagePullSecrets }}
      {{- range $key, $value := set $optional "securityContext" $values.podSecurityContext }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if not $values.affinity }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "lvp.cleanup.selector" . | nindent 20 }}
      {{- end }}
      containers:
        - name: cleanup
          image: {{ tpl $values.image . | quote }}
          {{- with .Values.imagePullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          args:
            - --leader-elect-resource-name={{ $name }}
            {{- with include "lvp.onDemandClasses" . }}
            - --on-demand-classes={{ . }}
            {{- end }}
            {{- if $values.enabled }}
            - --storageclass-names={{ join "," $values.storageClassNames }}
            - --pvc-deletion-delay={{ $values.pvcDeletionDelay }}
            - --max-missing-fraction={{ $values.maxMissingFraction }}
            {{- with $values.nodeIdentityLabels }}
            - --node-identity-labels={{ join "," . }}
            {{- end }}
            {{- if $values.deleteStuckPods }}
            - --delete-stuck-pods
            {{- end }}
            {{- if include "lvp.cleanup.replacesDead" . }}
            - --replace-dead-after={{ $values.replaceDeadAfter }}
            {{- end }}
            {{- if $values.dryRun }}
            - --dry-run
            {{- end }}
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: MY_NAMESPACE
              valueFrom:
                fieldRef:
                  apiVersion: v1
                  fieldPath: metadata.namespace
          ports:
            - name: metrics
              containerPort: 8080
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          {{- with $values.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
{{- end }}

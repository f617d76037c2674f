{{- $name := include "lvp.agent.name" . }}
{{- $image := tpl .Values.image . }}
{{- $state := tpl .Values.stateDir . | clean }}
{{- $folders := include "lvp.folders" . | fromYaml }}
{{- $secrets := list }}
{{- range .Values.imagePullSecrets }}
{{- $secrets = append $secrets .name }}
{{- end }}
{{- /* The user's own mounts may ask for a class's folder by the class's name. */}}
{{- $mounts := .Values.additionalVolumeMounts | default list }}
{{- range .Values.initContainers }}
{{- $mounts = concat $mounts (.volumeMounts | default list) }}
{{- end }}
{{- $wanted := dict }}
{{- range $mounts }}
{{- $_ := set $wanted .name true }}
{{- end }}
{{- range .Values.additionalVolumes }}
{{- $_ := unset $wanted .name }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ quote $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lvp.labels" (list . "agent") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "lvp.agent.selector" . | nindent 6 }}
  {{- with .Values.updateStrategy }}
  updateStrategy: {{- toYaml . | nindent 4 }}
  {{- end }}
  template:
    metadata: {{- include "lvp.podMetadata" (list . "agent" .Values) | nindent 6 }}
    spec:
      serviceAccountName: {{ include "lvp.agent.account" . | quote }}
      nodeSelector: {{- include "lvp.nodeSelector" .Values.nodeSelector | nindent 8 }}
      tolerations: {{- include "lvp.agent.tolerations" . | nindent 8 }}
      {{- range $key, $value := pick .Values "affinity" "hostPID" "imagePullSecrets" "initContainers" "priorityClassName" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: provisioner
          image: {{ quote $image }}
          {{- with .Values.imagePullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          args:
            - --leader-elect-resource-name={{ $name }}-agent
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: MY_NODE_NAME
              valueFrom:
                fieldRef:
                  apiVersion: v1
                  fieldPath: spec.nodeName
            - name: MY_NAMESPACE
              valueFrom:
                fieldRef:
                  apiVersion: v1
                  fieldPath: metadata.namespace
            {{- /* Set even with Jobs off, so that switching useJobForCleaning restarts no pod. */}}
            - name: JOB_CONTAINER_IMAGE
              value: {{ quote $image }}
            - name: JOB_SERVICE_ACCOUNT
              value: {{ include "lvp.agent.account" . | quote }}
            - name: JOB_STATE_HOST_DIR
              value: {{ quote $state }}
            {{- $optional := dict "JOB_IMAGE_PULL_POLICY" .Values.imagePullPolicy "JOB_IMAGE_PULL_SECRETS" (join "," $secrets) }}
            {{- range $variable, $value := set $optional "KUBECONFIG" .Values.kubeConfigEnv }}
            {{- if $value }}
            - name: {{ $variable }}
              value: {{ quote $value }}
            {{- end }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: 8080
          {{- range $probe, $route := dict "startupProbe" "/healthz" "livenessProbe" "/healthz" "readinessProbe" "/ready" }}
          {{- with get $.Values $probe }}
          {{ $probe }}: {{- include "lvp.probe" (list . $route) | nindent 12 }}
          {{- end }}
          {{- end }}
          {{- with .Values.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext: {{- include "lvp.agent.securityContext" . | nindent 12 }}
          volumeMounts:
            - name: provisioner-config
              mountPath: /etc/provisioner/config
              readOnly: true
            - name: provisioner-state
              mountPath: /var/lib/local-volume-provisioner
            {{- if and .Values.mountDevVolume (not (hasKey $folders "/dev")) }}
            - name: provisioner-dev
              mountPath: /dev
            {{- end }}
            {{- range $inside, $_ := $folders }}
            - name: {{ include "lvp.folderVolume" $inside }}
              mountPath: {{ quote $inside }}
              mountPropagation: HostToContainer
            {{- end }}
            {{- with .Values.additionalVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: provisioner-config
          configMap:
            name: {{ $name }}-config
        - name: provisioner-state
          hostPath:
            path: {{ quote $state }}
            type: DirectoryOrCreate
        {{- if .Values.mountDevVolume }}
        - name: provisioner-dev
          hostPath:
            path: /dev
        {{- end }}
        {{- range $inside, $host := $folders }}
        - name: {{ include "lvp.folderVolume" $inside }}
          hostPath:
            path: {{ quote $host }}
            type: DirectoryOrCreate
        {{- end }}
        {{- range .Values.classes }}
        {{- if hasKey $wanted .name }}
        - name: {{ quote .name }}
          hostPath:
            path: {{ quote .hostDir }}
        {{- end }}
        {{- end }}
        {{- with .Values.additionalVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}

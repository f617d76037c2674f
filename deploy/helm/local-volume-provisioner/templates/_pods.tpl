{{/* Takes (list ROOT COMPONENT ITS_VALUES). Nothing here may follow the config, or a config change would restart pods. */}}
{{- define "lvp.podMetadata" -}}
{{- $values := last . }}
{{- $annotations := include "lvp.textMap" $values.podAnnotations | fromYaml }}
{{- if (first .).Values.scrapeAnnotations }}
{{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "8080" "prometheus.io/path" "/metrics" }}
{{- $annotations = merge $annotations $scrape }}
{{- end }}
{{- $labels := merge (include "lvp.identity" (initial .) | fromYaml) (include "lvp.textMap" $values.podLabels | fromYaml) -}}
labels: {{- toYaml $labels | nindent 2 }}
{{- with $annotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "lvp.nodeSelector" -}}
{{ merge (dict "kubernetes.io/os" "linux") (include "lvp.textMap" . | fromYaml) | toYaml }}
{{- end }}

{{/* The start-up taint is always tolerated, so that switching removeNodeNotReadyTaint restarts no pod. */}}
{{- define "lvp.agent.tolerations" -}}
{{- $tolerations := .Values.tolerations | default list }}
{{- with .Values.provisionerNotReadyNodeTaintKey }}
{{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}
{{- end }}
{{- toYaml $tolerations }}
{{- end }}

{{/* Takes (list PROBE ROUTE). Helm merges maps, so a handler in values.yaml would stay beside the user's own. */}}
{{- define "lvp.probe" -}}
{{- $probe := deepCopy (first .) }}
{{- if not (or $probe.httpGet $probe.tcpSocket $probe.exec $probe.grpc) }}
{{- $_ := set $probe "httpGet" (dict "path" (last .) "port" "metrics") }}
{{- else if $probe.httpGet }}
{{- $_ := merge $probe.httpGet (dict "port" "metrics") }}
{{- end }}
{{- toYaml $probe }}
{{- end }}

{{- define "lvp.agent.securityContext" -}}
{{- $own := .Values.securityContext | default dict }}
{{- $context := dict "privileged" true }}
{{- if not (dig "privileged" .Values.privileged $own) }}
{{- $context = include "lvp.agent.unprivileged" . | fromYaml }}
{{- end }}
{{- range $key, $value := $own }}
{{- $_ := set $context $key $value }}
{{- end }}
{{- toYaml $context }}
{{- end }}

{{/* Enough to delete what any user left behind: in closed folders, in sticky ones, and marked immutable,
and to give the top folder its owner and mode back. */}}
{{- define "lvp.agent.unprivileged" -}}
privileged: false
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
  add: [CHOWN, DAC_OVERRIDE, FOWNER, FSETID, LINUX_IMMUTABLE]
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{/* The discovery folders, from the path in the container to the one on the host. Classes may share one. */}}
{{- define "lvp.folders" -}}
{{- $folders := dict }}
{{- range include "lvp.classFolders" . | fromYamlArray }}
{{- $inside := .mountDir | default .hostDir | clean }}
{{- if and (hasKey $folders $inside) (ne (get $folders $inside) (clean .hostDir)) }}
{{- fail (printf "class %q: mountDir %s already shows %s; give each hostDir its own mountDir" .name $inside (get $folders $inside)) }}
{{- end }}
{{- $_ := set $folders $inside (clean .hostDir) }}
{{- end }}
{{- toYaml $folders }}
{{- end }}

{{/* Every discovery folder, a class's own or one of its moreFolders, with the class's name and volumeMode. */}}
{{- define "lvp.classFolders" -}}
{{- $all := list }}
{{- range $class := .Values.classes }}
{{- range prepend ($class.moreFolders | default list) $class }}
{{- $all = append $all (merge (pick $class "name" "volumeMode") (pick . "hostDir" "mountDir" "deviceSelector")) }}
{{- end }}
{{- end }}
{{- toYaml $all }}
{{- end }}

{{/* Named after the folder and not its class, so that renaming a class restarts no pod. */}}
{{- define "lvp.folderVolume" -}}
disks-{{ sha256sum . | trunc 10 }}
{{- end }}

{{- /* Refuses what the schema cannot express or explain. Helm renders in reverse order of name, so this runs first. */}}
{{- if not (hasKey .Values "cleanup") }}
{{- fail "this chart's defaults are missing, as happens with --reuse-values from another chart; use --reset-then-reuse-values" }}
{{- end }}
{{- with include "lvp.movedValues" . }}
{{- fail (print "these values have another place in this chart:" .) }}
{{- end }}
{{- /* A mirror of the other project's image has another path, but keeps a version that this one has not reached. */}}
{{- $theirs := `(sig-storage|external_storage)/local-volume-|local-volume-(provisioner|node-cleanup):v2\.[0-9]\.[0-9]+(@|$)` }}
{{- range $key, $image := dict "image" .Values.image "cleanup.image" .Values.cleanup.image }}
{{- if regexMatch $theirs $image }}
{{- fail (printf "%s: %s is local-static-provisioner's, which cannot run under this chart; remove %s from your values, and set registry to where you pushed this project's images" $key $image $key) }}
{{- end }}
{{- end }}
{{- if .Values.enableWindows }}
{{- fail "enableWindows: this agent runs on Linux only; set it to false, and keep local-static-provisioner for Windows nodes" }}
{{- end }}
{{- if .Values.useAlphaAPI }}
{{- fail "useAlphaAPI: it was for Kubernetes before 1.10, which this agent does not support; remove it" }}
{{- end }}
{{- if and .Values.removeNodeNotReadyTaint (not .Values.provisionerNotReadyNodeTaintKey) }}
{{- fail "removeNodeNotReadyTaint: no taint is named; set provisionerNotReadyNodeTaintKey" }}
{{- end }}

{{- $privileged := (include "lvp.agent.securityContext" . | fromYaml).privileged }}
{{- if and .Values.useJobForCleaning (not $privileged) }}
{{- fail "useJobForCleaning: Jobs wipe devices, which an unprivileged agent cannot serve; set it to false, or privileged to true" }}
{{- end }}

{{- $state := tpl .Values.stateDir . | clean }}
{{- if not (isAbs $state) }}
{{- fail (printf "stateDir: %q is not an absolute path; start it with /" $state) }}
{{- end }}

{{- $seen := list }}
{{- range .Values.classes }}
{{- if has .name $seen }}
{{- fail (printf "classes: %q is listed twice; give each class its own name, and list a class's further folders in its moreFolders" .name) }}
{{- end }}
{{- $seen = append $seen .name }}
{{- if kindIs "map" .prepare }}
{{- $rules := list }}
{{- range prepend (.moreFolders | default list) . }}
{{- $rules = append $rules .deviceSelector }}
{{- end }}
{{- if not (compact $rules) }}
{{- fail (printf "class %q: prepare builds only on drives that a deviceSelector takes; add one" .name) }}
{{- end }}
{{- if and .prepare.slices .prepare.sliceSize }}
{{- fail (printf "class %q: prepare has both slices and sliceSize; remove one" .name) }}
{{- end }}
{{- if and .prepare.onDemand (or .prepare.slices .prepare.sliceSize) }}
{{- fail (printf "class %q: prepare.onDemand gives each claim its own size; remove slices and sliceSize" .name) }}
{{- end }}
{{- $verified := list "/scripts/blkdiscard.sh" "/scripts/dd_zero.sh" "/scripts/shred.sh" }}
{{- if and .prepare.onDemand (not .prepare.encrypt) .blockCleanerCommand (not (has (first (.blockCleanerCommand | default list)) $verified)) }}
{{- fail (printf "class %q: blockCleanerCommand may leave data, which the next volume of an unencrypted onDemand pool would show; remove it, or set prepare.encrypt to true" .name) }}
{{- end }}
{{- if and (gt (int .prepare.minDrives) 1) (not .prepare.stripe) }}
{{- fail (printf "class %q: prepare.minDrives applies only to a stripe; set stripe: true, or remove it" .name) }}
{{- end }}
{{- if not $.Values.mountDevVolume }}
{{- fail (printf "class %q: prepare makes devices in the node's /dev; set mountDevVolume to true" .name) }}
{{- end }}
{{- end }}
{{- end }}
{{- range include "lvp.classFolders" . | fromYamlArray }}
{{- if and (not $privileged) (or (eq (.volumeMode | default "") "Block") (kindIs "map" .deviceSelector)) }}
{{- fail (printf "class %q serves devices, which an unprivileged agent cannot open; set privileged to true, or move the class to another release" .name) }}
{{- end }}
{{- if hasPrefix (print (clean .hostDir | trimSuffix "/") "/") (print $state "/") }}
{{- fail (printf "stateDir: %s lies in the folder of class %q, where a wipe could reach it; choose another" $state .name) }}
{{- end }}
{{- end }}

{{- /* The agent's own mounts would be hidden by a class's folder above them, or be found in it as disks. */}}
{{- $own := list "/etc/provisioner/config" "/var/lib/local-volume-provisioner" }}
{{- $folders := include "lvp.folders" . | fromYaml }}
{{- range $inside, $host := $folders }}
{{- range $own }}
{{- if hasPrefix (print (trimSuffix "/" $inside) "/") (print . "/") }}
{{- fail (printf "classes: %s would be mounted over the agent's own %s; give its class another mountDir" $host .) }}
{{- end }}
{{- end }}
{{- if and $.Values.mountDevVolume (eq $inside "/dev") (ne $host "/dev") }}
{{- fail (printf "classes: %s would be mounted over the node's /dev; give its class another mountDir" $host) }}
{{- end }}
{{- end }}
{{- $taken := concat $own (keys $folders) (.Values.mountDevVolume | default false | ternary (list "/dev") list) }}
{{- range .Values.additionalVolumeMounts }}
{{- if has (.mountPath | default "" | clean) $taken }}
{{- fail (printf "additionalVolumeMounts: %s is already mounted; remove the entry, or give it another mountPath" .mountPath) }}
{{- end }}
{{- $taken = append $taken (.mountPath | default "" | clean) }}
{{- end }}

{{- with .Values.cleanup }}
{{- if and .enabled (not .storageClassNames) }}
{{- fail "cleanup.storageClassNames is empty; list the classes whose claims may be deleted once their Node is gone" }}
{{- end }}
{{- if and (include "lvp.cleanup.runs" $) (not .serviceAccount.create) (not .serviceAccount.name) }}
{{- fail "cleanup.serviceAccount.name is empty; name the account, or set cleanup.serviceAccount.create to true" }}
{{- end }}
{{- end }}

{{- if include "lvp.strict" . }}
{{- /* Given no version, helm template assumes one that is below 1.30 until Helm 3.15. */}}
{{- $informed := or (include "lvp.seesCluster" .) (semverCompare ">=3.15.0-0" .Capabilities.HelmVersion.Version) }}
{{- if and $informed (include "lvp.lacksPolicies" .) }}
{{- fail "nodeRestriction.enabled: it needs Kubernetes 1.30 or later; set it to auto or false" }}
{{- end }}
{{- if regexMatch "leader-elect-resource-name" (toJson .Values.extraArgs) }}
{{- fail "extraArgs: with nodeRestriction.enabled: true, an agent may write only the Lease that the chart names; remove the flag that renames or moves it, or set enabled to auto" }}
{{- end }}
{{- if include "lvp.sharesAccount" . }}
{{- fail "cleanup.serviceAccount.name: nodeRestriction would confine the controller with the agent; give it its own account" }}
{{- end }}
{{- end }}

{{- /* helm template prints no notes, but it does print these. */}}
{{- if not (include "lvp.seesCluster" .) }}
# helm template includes the LocalDrive CRD only with --include-crds.
{{- end }}
{{- with include "lvp.whyUnrestricted" . }}
# WARNING: node restriction is off, because {{ . }}
{{- end }}

{{/* Takes (list ROOT KEY), and gives that value of nodeRestriction as "true", "false" or "auto". */}}
{{- define "lvp.restriction.value" -}}
{{- $value := get ((first .).Values.nodeRestriction | default dict) (last .) }}
{{- kindIs "bool" $value | ternary (toString $value) "auto" }}
{{- end }}

{{/* With enabled: true, no rule gives way to upstream's pods, to webhooks or to other values. */}}
{{- define "lvp.strict" -}}
{{ if eq (include "lvp.restriction.value" (list . "enabled")) "true" }}true{{ end }}
{{- end }}

{{- define "lvp.checksClasses" -}}
{{ if ne (include "lvp.restriction.value" (list . "checkClasses")) "false" }}true{{ end }}
{{- end }}

{{/* What a new PV's hostname is compared with: "label", "name", or nothing. */}}
{{- define "lvp.hostnameCheck" -}}
{{- $default := include "lvp.strict" . | empty | ternary "" "label" }}
{{- get (dict "true" "label" "false" "name" "auto" $default) (include "lvp.restriction.value" (list . "lookUpHostnames")) }}
{{- end }}

{{/* Helm knows the kinds of a cluster only when it has one. helm template has only a version to go by. */}}
{{- define "lvp.seesCluster" -}}
{{ if .Capabilities.APIVersions.Has "apps/v1/DaemonSet" }}true{{ end }}
{{- end }}

{{/* Takes (list ROOT KIND). Without a cluster to ask, a kind of the Prometheus operator is taken to exist. */}}
{{- define "lvp.hasMonitoring" -}}
{{- $root := first . }}
{{- if or ($root.Capabilities.APIVersions.Has (print "monitoring.coreos.com/v1/" (last .))) (not (include "lvp.seesCluster" $root)) }}true{{ end }}
{{- end }}

{{- define "lvp.lacksPolicies" -}}
{{- if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy" }}
{{- else if or (include "lvp.seesCluster" .) (semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version) }}true{{ end }}
{{- end }}

{{- define "lvp.sharesAccount" -}}
{{ if and (include "lvp.cleanup.runs" .) (eq (include "lvp.cleanup.account" .) (include "lvp.agent.account" .)) }}true{{ end }}
{{- end }}

{{/* Why node restriction is off, and how to turn it on. Empty if it is on. */}}
{{- define "lvp.whyUnrestricted" -}}
{{- $off := eq (include "lvp.restriction.value" (list . "enabled")) "false" }}
{{- if include "lvp.strict" . }}
{{- else if include "lvp.lacksPolicies" . -}}
the cluster (Kubernetes {{ .Capabilities.KubeVersion.Version }}) has no ValidatingAdmissionPolicies, which exist from 1.30 on. Upgrade this release once it has them.
{{- /* --reuse-values replaces this chart's defaults with the earlier chart's, and those of 0.2 had no checkClasses. */}}
{{- else if and $off (not (hasKey .Values.nodeRestriction "checkClasses")) -}}
nodeRestriction.enabled is false. That was the earlier chart's default, which --reuse-values keeps as if you had set it. To turn it on, upgrade with --reset-then-reuse-values.
{{- else if $off -}}
nodeRestriction.enabled is false. To turn it on, set that to auto.
{{- else if include "lvp.sharesAccount" . -}}
the cleanup controller shares the agent's account, and has to write to the PVs of all nodes. Give it its own in cleanup.serviceAccount.
{{- else if eq (include "lvp.agent.account" .) "default" -}}
the agent uses the account default, so other pods of the namespace would be confined with it. Give it its own in serviceAccount.
{{- else if .Values.kubeConfigEnv -}}
kubeConfigEnv gives the agent credentials that may name no node. If they are the pod's own token, set nodeRestriction.enabled to true.
{{- end }}
{{- end }}

{{- define "lvp.restricted" -}}
{{ if not (include "lvp.whyUnrestricted" .) }}true{{ end }}
{{- end }}

{{/* Takes (list ROOT RESOURCE). The agent needs no rbac.extraRules, so writes that they grant are for another container. */}}
{{- define "lvp.yieldsToExtraRules" -}}
{{- if not (include "lvp.strict" (first .)) }}
{{- $group := get (dict "jobs" "batch" "leases" "coordination.k8s.io") (last .) }}
{{- range $rule := (first .).Values.rbac.extraRules }}
{{- $groups := $rule.apiGroups | default list }}
{{- $resources := $rule.resources | default list }}
{{- if and (or (has $group $groups) (has "*" $groups)) (or (has (last $) $resources) (has "*" $resources)) }}
{{- if without ($rule.verbs | default list) "get" "list" "watch" }}true{{ end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* The start of the name of each agent's Lease. The last flag wins, as it does in the agent. */}}
{{- define "lvp.agent.lease" -}}
{{- $flag := "-leader-elect-resource-name[= ]" }}
{{- $given := regexFindAll (print $flag "[^ ]+") (join " " (.Values.extraArgs | default list)) -1 }}
{{- regexReplaceAll $flag (last $given | default (print (include "lvp.agent.name" .) "-agent")) "" }}
{{- end }}

{{/*
CEL for "the request is the agent's". Kustomize changes an account's namespace and adds to its name, but cannot change
an expression. So an account with a similar name counts too, if it has the mark that the agent's ClusterRole carries.
An account that has the mark only through a wildcard also has the verb that no role names.
*/}}
{{- define "lvp.cel.isAgent" -}}
{{- $account := include "lvp.agent.account" . }}
{{- $mark := printf "authorizer.group('local-volume-provisioner.internal').resource('noderestrictions').name('%s')" (include "lvp.agent.name" .) -}}
request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $account }}' || {{ "" -}}
request.userInfo.username.matches('^system:serviceaccount:[^:]+:.*{{ $account }}') && {{ "" -}}
{{ $mark }}.check('obey').allowed() && !{{ $mark }}.check('wildcard').allowed()
{{- end }}

{{/* CEL for the name of the Node that the request's token was issued for, or ''. */}}
{{- define "lvp.cel.node" -}}
request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
{{- end }}

{{/*
Takes (list VALUE NAME LIMIT), and gives CEL for "VALUE is NAME as the agent shortens it to LIMIT". A name that is too
long ends in a SHA-256, which CEL cannot compute, so only its start is compared.
*/}}
{{- define "lvp.cel.shortened" -}}
{{- $value := index . 0 }}
{{- $name := index . 1 }}
{{- $limit := index . 2 -}}
(size({{ $name }}) <= {{ $limit }} ? {{ $value }} == {{ $name }} : {{ $value }}.matches('-[0-9a-f]{16}$') && {{ "" -}}
{{ $value }}.substring(0, size({{ $value }}) - 17) == {{ $name }}.substring(0, {{ sub $limit 17 }}).find('^.*[^.-]'))
{{- end }}

{{/* Takes CEL for a text, and gives CEL for "it is the name under which the token's Node publishes PVs". */}}
{{- define "lvp.cel.isPublisher" -}}
{{ . }}.startsWith('local-volume-provisioner-' + variables.node) && {{ "" -}}
{{ . }}.substring(size('local-volume-provisioner-' + variables.node)).matches('^(-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})?$')
{{- end }}

{{/* Takes CEL for a label's value, and gives CEL for "it stands for the token's Node". */}}
{{- define "lvp.cel.isNodeLabel" -}}
{{ include "lvp.cel.shortened" (list . "variables.node" 63) }}
{{- end }}

{{/* Takes CEL for a regular expression, and gives CEL for "of the metadata, only such labels and annotations change". */}}
{{- define "lvp.cel.onlyKeys" -}}
[[dyn(object.metadata), dyn(oldObject.metadata)]].all(pair, pair.all(side, side.all(field, {{ "" -}}
field in ['managedFields', 'labels', 'annotations'] || pair[0][?field] == pair[1][?field]))) && {{ "" -}}
[[dyn(object.metadata.?labels.orValue({})), dyn(oldObject.metadata.?labels.orValue({}))], {{ "" -}}
[dyn(object.metadata.?annotations.orValue({})), dyn(oldObject.metadata.?annotations.orValue({}))]].all(pair, {{ "" -}}
pair.all(side, side.all(key, key.matches({{ . }}) || pair[0][?key] == pair[1][?key])))
{{- end }}

{{/*
A policy on the agent's writes to one resource, and its binding. Takes a dict: root, group, resource, and rules, which
names a template with the parts of the policy that differ. The dict may also have a name, a version and operations.
*/}}
{{- define "lvp.restriction" }}
{{- $name := print (include "lvp.agent.name" .root) "-" (.name | default .resource) }}
{{- $labels := include "lvp.labels" (list .root "agent") }}
{{- $rules := include .rules .root | fromYaml }}
{{- with $rules.Error }}{{ fail . }}{{ end }}
{{- $agent := dict "name" "agent" "expression" (include "lvp.cel.isAgent" .root) }}
{{- $node := dict "name" "node" "expression" (include "lvp.cel.node" .) }}
{{- $bound := dict "expression" "variables.node != ''" "message" "this token names no node; use the token of a pod that runs on one" }}
{{- $validations := list }}
{{- range prepend $rules.validations $bound }}
{{- $validations = append $validations (merge (dict "reason" "Forbidden" "message" (print "nodeRestriction: " .message)) .) }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ quote $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  {{- with $rules.paramKind }}
  paramKind: {{ toJson . }}
  {{- end }}
  {{- /* The server's defaults are written out, or a GitOps controller would keep trying to remove them. */}}
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - apiGroups: [{{ quote .group }}]
        apiVersions: [{{ .version | default "v1" }}]
        resources: [{{ .resource }}]
        operations: [{{ .operations | default "CREATE, UPDATE, DELETE" }}]
        scope: "*"
  matchConditions: {{- prepend ($rules.matchConditions | default list) $agent | toYaml | nindent 4 }}
  variables: {{- prepend ($rules.variables | default list) $node | toYaml | nindent 4 }}
  validations: {{- toYaml $validations | nindent 4 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ quote $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
  {{- with $rules.binding }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* Takes (list ROOT RESOURCE), and gives the reason why that resource has no policy although the others have. */}}
{{- define "lvp.whyLeftOut" -}}
{{- if and (has (last .) (list "jobs" "leases" "secrets")) (include "lvp.yieldsToExtraRules" .) -}}
rbac.extraRules grants writes to them
{{- else if and (eq (last .) "leases") (contains "$" (include "lvp.agent.lease" (first .))) -}}
extraArgs names the Lease by a variable
{{- end }}
{{- end }}

{{/* The part of the notes that says whether node restriction is on, and what it leaves out. */}}
{{- define "lvp.restriction.notes" -}}
{{- with include "lvp.whyUnrestricted" . -}}
WARNING: node restriction is off, so one node's token can change the volumes of every node. It is off because
{{ . }}
{{- else -}}
Node restriction is on: each agent's token may write only what belongs to its node. See docs/permissions.md.
{{- if not (include "lvp.hostnameCheck" .) }}
  It does not check which hostname a new PV is pinned to. Set nodeRestriction.lookUpHostnames for that.
{{- end }}
{{- if not (include "lvp.checksClasses" .) }}
  It does not compare new PVs and wipe Jobs with the classes, because nodeRestriction.checkClasses is false.
{{- end }}
{{- if and .Values.useJobForCleaning (not (include "lvp.strict" .)) }}
  It does not check a wipe Job's image or command. Set nodeRestriction.enabled to true for that.
{{- end }}
{{- if include "lvp.yieldsToExtraRules" (list . "nodes") }}
  It allows any change to the agent's own Node, because rbac.extraRules grants writes to Nodes.
{{- end }}
{{- range $resource := list "jobs" "leases" "secrets" }}
{{- with include "lvp.whyLeftOut" (list $ $resource) }}
  It is off for {{ title $resource }}, because {{ . }}.
{{- end }}
{{- end }}
{{- if not .Values.serviceAccount.create }}
  It also confines any other pod that uses the account {{ include "lvp.agent.account" . }}.
{{- end }}
{{- end }}
{{- end }}

{{- define "lvp.restricted" -}}
{{ if (.Values.nodeRestriction).enabled }}true{{ end }}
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

{{/* Takes CEL for a label's value, and gives CEL for "it stands for the token's Node". */}}
{{- define "lvp.cel.isNodeLabel" -}}
{{ include "lvp.cel.shortened" (list . "variables.node" 63) }}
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
{{- $user := printf "system:serviceaccount:%s:%s" .root.Release.Namespace (include "lvp.agent.account" .root) }}
{{- $agent := dict "name" "agent" "expression" (printf "request.userInfo.username == '%s'" $user) }}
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
  matchConstraints:
    resourceRules:
      - apiGroups: [{{ quote .group }}]
        apiVersions: [{{ .version | default "v1" }}]
        resources: [{{ .resource }}]
        operations: [{{ .operations | default "CREATE, UPDATE, DELETE" }}]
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

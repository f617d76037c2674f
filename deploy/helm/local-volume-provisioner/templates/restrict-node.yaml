{{- /* With nodeRestriction, an agent changes only its own Node's taint and pool labels, and writes only its own Lease and Events. */}}

{{- define "lvp.restriction.nodes" -}}
validations:
  - expression: request.operation == 'UPDATE' && request.name == variables.node
    message: an agent may change only its own Node
  {{- if include "lvp.yieldsToExtraRules" (list . "nodes") }}
  {{- else if include "lvp.onDemandClasses" . }}
  - expression: >-
      {{ include "lvp.cel.onlyKeys" "'^local-volume-provisioner/(room|pools)[.]'" }} &&
      [[dyn(object.spec), dyn(oldObject.spec)]].all(pair,
      pair.all(side, side.all(field, field == 'taints' || pair[0][?field] == pair[1][?field]))) &&
      [oldObject.spec.?taints.orValue([])].all(taints, object.spec.?taints.orValue([]) in
      [dyn(taints), dyn(taints.filter(taint, taint.key != {{ .Values.provisionerNotReadyNodeTaintKey | default "" | toJson }}))])
    message: an agent may only tell of its pools, and lift the taint that provisionerNotReadyNodeTaintKey names
  {{- else }}
  - expression: >-
      [[dyn(object.metadata), dyn(oldObject.metadata)], [dyn(object.spec), dyn(oldObject.spec)]].all(pair,
      pair.all(side, side.all(field, field in ['managedFields', 'taints'] || pair[0][?field] == pair[1][?field]))) &&
      object.spec.?taints.orValue([]) ==
      oldObject.spec.?taints.orValue([]).filter(taint, taint.key != {{ .Values.provisionerNotReadyNodeTaintKey | default "" | toJson }})
    message: an agent may only lift the taint that provisionerNotReadyNodeTaintKey names
  {{- end }}
{{- end }}

{{- define "lvp.restriction.leases" -}}
variables:
  - name: lease
    expression: "'{{ include "lvp.agent.lease" . }}-' + variables.node"
  - name: label
    expression: object.metadata.?labels[?'local-volume-provisioner/node'].orValue('')
validations:
  # A shortened name does not tell two Nodes apart, but the Lease's owner does.
  - expression: >-
      request.operation != 'DELETE' &&
      {{- if not (regexMatch "leader-elect-resource-namespace" (toJson .Values.extraArgs)) }}
      request.namespace == request.userInfo.username.split(':')[2] &&
      {{- end }}
      {{ include "lvp.cel.shortened" (list "object.metadata.name" "variables.lease" 253) }} &&
      (variables.label == '' || {{ include "lvp.cel.isNodeLabel" "variables.label" }}) &&
      (size(variables.lease) <= 253 || [object, oldObject].all(lease,
      lease == null || lease.metadata.?ownerReferences.orValue([]).map(owner, owner.name) == [variables.node]))
    message: an agent may write only its own node's Lease
{{- end }}

{{- define "lvp.restriction.events" -}}
validations:
  {{- if include "lvp.strict" . }}
  - expression: request.operation == 'CREATE' && dyn(object).?source.?host.orValue('') == variables.node
  {{- else }}
  # local-static-provisioner names its node in the component and not as the host, and patches an Event that repeats.
  - expression: >-
      request.operation != 'DELETE' && [object, oldObject].all(event, event == null ||
      dyn(event).?source.?host.orValue('') == variables.node || dyn(event).?source.?host.orValue('') == '' &&
      [dyn(event).?source.?component.orValue('')].all(by, {{ include "lvp.cel.isPublisher" "by" }}))
  {{- end }}
    message: an agent's Events must name its own node as their source
{{- end }}

{{- if include "lvp.restricted" . }}
{{- range $resource, $group := dict "nodes" "" "leases" "coordination.k8s.io" "events" "" }}
{{- if not (include "lvp.whyLeftOut" (list $ $resource)) }}
{{- include "lvp.restriction" (dict "root" $ "group" $group "resource" $resource "rules" (print "lvp.restriction." $resource)) }}
{{- end }}
{{- end }}
{{- end }}

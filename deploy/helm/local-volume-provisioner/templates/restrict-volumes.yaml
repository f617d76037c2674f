{{- /* With nodeRestriction, an agent writes only the local PVs of its own node. */}}

{{/* Each class's selector as JSON lists of text, since a list or map in CEL can hold only one type. */}}
{{- define "lvp.cel.selectors" -}}
{{- $selectors := dict }}
{{- range .Values.classes }}
{{- $terms := list }}
{{- range $term := .selector }}
{{- $requirements := list }}
{{- range $kind := list "matchExpressions" "matchFields" }}
{{- range get $term $kind | default list }}
{{- $words := list $kind .key (lower .operator) }}
{{- range get . "values" | default list }}
{{- $words = append $words (include "lvp.text" .) }}
{{- end }}
{{- $requirements = append $requirements $words }}
{{- end }}
{{- end }}
{{- $terms = append $terms $requirements }}
{{- end }}
{{- $_ := set $selectors .name $terms }}
{{- end }}
{{- toJson $selectors }}
{{- end }}

{{- define "lvp.restriction.volumes" -}}
{{- $hostnames := include "lvp.hostnameCheck" . }}
{{- $folders := dict }}
{{- range include "lvp.classFolders" . | fromYamlArray }}
{{- $_ := set $folders .name (append (get $folders .name | default list) (print (clean .hostDir | trimSuffix "/") "/")) }}
{{- end -}}
variables:
  - name: creating
    expression: request.operation == 'CREATE'
  - name: label
    expression: object.metadata.?labels[?'local-volume-provisioner/node'].orValue('')
  - name: class
    expression: object.spec.?storageClassName.orValue('')
  - name: terms
    expression: object.spec.nodeAffinity.required.nodeSelectorTerms
  - name: pinnedByName
    expression: variables.terms[0].?matchExpressions[?0].?values.orValue([]) == [variables.node]
validations:
  # A PV belongs to the Node that its annotations name, in full. Those of local-static-provisioner have only the first.
  - expression: >-
      [object, oldObject].all(pv, pv == null || has(pv.spec.local) &&
      [pv.metadata.?annotations[?'pv.kubernetes.io/provisioned-by'].orValue('')].all(by,
      [pv.metadata.?annotations[?'local-volume-provisioner/node-name'].orValue('')].all(name,
      name in ['', variables.node] && (by == '' ? name != '' : {{ include "lvp.cel.isPublisher" "by" }}))))
    message: an agent may write only local PVs whose provisioned-by and node-name annotations name its own node
  # local-static-provisioner creates PVs without the label. The look-up of hostnames sees only those that have it.
  - expression: >-
      object == null || variables.label == ''
      {{- if include "lvp.strict" . }} && !variables.creating
      {{- else if eq $hostnames "label" }} && (!variables.creating || variables.pinnedByName)
      {{- end }} ||
      {{ include "lvp.cel.isNodeLabel" "variables.label" }}
    message: the label local-volume-provisioner/node must name the agent's own node
  - expression: >-
      request.operation != 'UPDATE' || object.spec.nodeAffinity == oldObject.spec.nodeAffinity &&
      variables.class == oldObject.spec.?storageClassName.orValue('')
    message: an agent may not change a PV's class or node affinity
  {{- if include "lvp.checksClasses" . }}
  - expression: >-
      !variables.creating || {{ toJson $folders }}[?variables.class].orValue([]).exists(folder,
      object.spec.local.path.startsWith(string(folder)) &&
      object.spec.local.path.substring(size(folder)).matches('^[^/]*[^/.][^/]*$'))
    message: a new PV must be an entry in the hostDir of its class; list the class in the chart's classes
  {{- else }}
  - expression: >-
      !variables.creating || variables.pinnedByName && size(variables.terms) == 1 ||
      object.spec.local.path.matches('^(/[^/]*[^/.][^/]*){2,}$') && !object.spec.local.path.matches(
      '^/(bin|boot|etc|lib|lib64|proc|root|run|sbin|sys|usr|var/(log|run|lib/(containerd|containers|docker|etcd|kubelet)))(/|$)|^/var/lib$')
    message: a new PV that may be for another node must not be in a system directory
  {{- end }}
  - expression: >-
      !variables.creating || variables.terms[0].?matchExpressions[?0].hasValue() &&
      [variables.terms[0].matchExpressions[0]].all(here,
      here.key == 'kubernetes.io/hostname' && here.operator == 'In' && size(here.values) == 1)
    message: a new PV's node affinity must start with one hostname
  {{- if eq $hostnames "name" }}
  - expression: "!variables.creating || variables.pinnedByName"
    message: a new PV's hostname must be the name of the agent's Node; where the two differ, set nodeRestriction.lookUpHostnames
  {{- end }}
  {{- if include "lvp.checksClasses" . }}
  - expression: >-
      !variables.creating || size(variables.terms) == 1 ||
      [variables.terms.map(term,
      term.?matchExpressions.orValue([]).map(r, ['matchExpressions', string(r.key), r.operator.lowerAscii()] + r.?values.orValue([])) +
      term.?matchFields.orValue([]).map(r, ['matchFields', string(r.key), r.operator.lowerAscii()] + r.?values.orValue([])))
      ].all(terms, terms == [terms[0]] + {{ include "lvp.cel.selectors" . }}[variables.class])
    message: a new PV's further node selector terms must be the selector of its class in the chart's classes
  {{- end }}
{{- end }}

{{/*
A token has its Node's name, and a PV has that Node's hostname label, which may differ. A policy can read other objects
only as parameters, so this one is tried with each Node. Its binding keeps that cost away from other programs' PVs.
*/}}
{{- define "lvp.restriction.hostnames" -}}
{{- $pinned := "object.spec.?nodeAffinity.?required.?nodeSelectorTerms[?0].?matchExpressions[?0].?values[?0].orValue('')" }}
{{- $labelled := "params.metadata.?labels[?'kubernetes.io/hostname'].orValue('')" -}}
paramKind: {apiVersion: v1, kind: Node}
binding:
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  matchResources:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector:
      matchExpressions: [{key: local-volume-provisioner/node, operator: Exists}]
matchConditions:
  - name: concerned
    expression: >-
      params.metadata.name == {{ include "lvp.cel.node" . }} || {{ $pinned }} == {{ $labelled }}
validations:
  - expression: >-
      params.metadata.name != variables.node || {{ $pinned }} == {{ $labelled }}
    message: a new PV's hostname must be the label kubernetes.io/hostname of the agent's own Node
  # A kubelet may relabel its Node, so the agent's own label proves nothing when another Node has the same.
  - expression: >-
      params.metadata.name == variables.node || {{ $pinned }} == variables.node
    message: a new PV's hostname is the label kubernetes.io/hostname of another Node; give each Node its own
{{- end }}

{{- if include "lvp.restricted" . }}
{{- $volumes := dict "root" . "group" "" "resource" "persistentvolumes" }}
{{- include "lvp.restriction" (merge (dict "rules" "lvp.restriction.volumes") $volumes) }}
{{- if eq (include "lvp.hostnameCheck" .) "label" }}
{{- include "lvp.restriction" (merge (dict "rules" "lvp.restriction.hostnames" "name" "hostnames" "operations" "CREATE") $volumes) }}
{{- end }}
{{- end }}

{{- /* For volumes on demand, the controller may patch Nodes and claims. With nodeRestriction, it changes only its own keys. */}}

{{- if and (include "lvp.onDemandClasses" .) (include "lvp.restricted" .) }}
{{- $name := include "lvp.cleanup.name" . }}
{{- $labels := include "lvp.labels" (list . "cleanup") }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes, persistentvolumeclaims]
        operations: [UPDATE]
        scope: "*"
  matchConditions:
    - name: controller
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "lvp.cleanup.account" . }}'
  variables:
    - name: keys
      expression: >-
        request.resource.resource == 'nodes' ? '^local-volume-provisioner/room[.]' :
        '^(local-volume-provisioner/(node|together)|volume[.]kubernetes[.]io/selected-node)$'
  validations:
    - expression: >-
        dyn(object).spec == dyn(oldObject).spec && {{ include "lvp.cel.onlyKeys" "variables.keys" }}
      reason: Forbidden
      message: "nodeRestriction: the controller may change only the labels and annotations that route claims"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}

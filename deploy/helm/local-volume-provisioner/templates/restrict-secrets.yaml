{{- /* With nodeRestriction, an agent creates only the recovery key's Secret. RBAC cannot limit a create to one name. */}}

{{- define "lvp.restriction.secrets" -}}
validations:
  # Kubernetes would put a token into a Secret of another type, and would delete one together with its owner.
  - expression: >-
      request.operation == 'CREATE' && request.namespace == request.userInfo.username.split(':')[2] &&
      object.metadata.name == '{{ include "lvp.recoveryKey.name" . }}' && object.type == 'Opaque' &&
      !has(object.metadata.ownerReferences)
    message: an agent may only create the Secret {{ include "lvp.recoveryKey.name" . }}, of type Opaque and with no owner
{{- end }}

{{- /* Classes that the chart does not know may be encrypted too. */}}
{{- $needed := or (include "lvp.keepsRecoveryKey" .) (not (include "lvp.checksClasses" .)) }}
{{- if and $needed (include "lvp.restricted" .) (not (include "lvp.whyLeftOut" (list . "secrets"))) }}
{{- include "lvp.restriction" (dict "root" . "group" "" "resource" "secrets" "rules" "lvp.restriction.secrets") }}
{{- end }}

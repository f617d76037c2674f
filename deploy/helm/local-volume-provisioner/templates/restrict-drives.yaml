{{- /* With nodeRestriction, an agent writes only its own node's LocalDrives, since their spec can ask for an erase. */}}

{{- define "lvp.restriction.drives" -}}
validations:
  # A shortened label does not tell two Nodes apart, but the owner does. An object that has lost one of the two, by an
  # edit or by being orphaned, may be mended as long as the other is proof enough.
  - expression: >-
      [object, oldObject].all(drive, drive == null ||
      [drive.metadata.?labels[?'local-volume-provisioner/node'].orValue('')].all(label,
      [drive.metadata.?ownerReferences.orValue([])].all(owners,
      owners.all(owner, owner.kind == 'Node' && owner.name == variables.node) &&
      (label == '' ? drive == oldObject && size(owners) > 0 : {{ include "lvp.cel.isNodeLabel" "label" }}) &&
      (size(owners) > 0 || request.operation != 'CREATE' && size(variables.node) <= 63))))
    message: an agent may write only LocalDrives that are labelled for, and owned by, its own Node
  - expression: object == null || object.?status.?node.orValue('') in ['', variables.node]
    message: a LocalDrive's status must name the agent's own node
{{- end }}

{{- if include "lvp.restricted" . }}
{{- include "lvp.restriction" (dict "root" . "group" "local-volume-provisioner.internal" "version" "'*'"
      "name" "localdrives" "resource" "localdrives, localdrives/status" "rules" "lvp.restriction.drives") }}
{{- end }}

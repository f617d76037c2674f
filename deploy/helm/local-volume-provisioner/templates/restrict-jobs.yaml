{{- /* With nodeRestriction, an agent creates only wipe Jobs for its own node, and deletes only those. */}}

{{- define "lvp.restriction.jobs" -}}
{{- $folders := list "/dev" (tpl .Values.stateDir . | clean) }}
{{- range include "lvp.classFolders" . | fromYamlArray }}
{{- $folders = append $folders (clean .hostDir) }}
{{- end -}}
variables:
  - name: deleting
    expression: request.operation == 'DELETE'
  - name: job
    expression: "variables.deleting ? oldObject : object"
  - name: pod
    expression: dyn(variables.job.spec.template.spec)
  - name: label
    expression: variables.job.metadata.?labels[?'kubernetes.io/hostname'].orValue('')
  - name: pinned
    expression: >-
      variables.pod.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms.orValue([]).map(term,
      term.?matchFields.orValue([]).exists(r, r.key == 'metadata.name' && r.operator == 'In' && r.values == [variables.node]))
      == [true]
validations:
  - expression: >-
      request.operation != 'UPDATE' && request.namespace == '{{ .Release.Namespace }}' &&
      variables.job.metadata.name.startsWith('cleanup-') && variables.job.metadata.?labels.?pvuuid.hasValue() &&
      {{ include "lvp.cel.isNodeLabel" "variables.label" }}
    message: an agent may create and delete only wipe Jobs that are labelled for its own node
  # The Jobs that local-static-provisioner left behind have only the label.
  - expression: variables.pinned || variables.deleting && variables.label == variables.node
    message: a wipe Job must be pinned to the agent's own node
  - expression: >-
      variables.deleting || variables.pod.?serviceAccountName.orValue('') == '{{ include "lvp.agent.account" . }}' &&
      variables.pod.containers.map(c, c.image) == [{{ tpl .Values.image . | toJson }}]
    message: a wipe Job must have the agent's account, and one container with the chart's image; an agent of an earlier release has to be replaced first
  - expression: >-
      variables.deleting || variables.pod.?volumes.orValue([]).all(v, v.?hostPath.?path.orValue('') in {{ uniq $folders | toJson }})
    message: a wipe Job may mount only /dev, the stateDir and the hostDir of a class
  - expression: >-
      variables.deleting || variables.pod.containers.all(c,
      c.?command.orValue([]) == ['/local-provisioner'] &&
      c.?args.orValue([]).map(a, a.find('^[^=]*')) == ['--state-dir', '--wipe-job'] &&
      c.?env.orValue([]).all(e, e.name == 'LOCAL_PV_BLKDEVICE' && !has(e.valueFrom)) &&
      c.all(field, field in ['name', 'image', 'imagePullPolicy', 'command', 'args', 'env', 'resources', 'securityContext',
      'volumeMounts', 'terminationMessagePath', 'terminationMessagePolicy']))
    message: a wipe Job's container may run only the agent's wipe
  # Fields are listed, and not excluded, because several can place a pod, and later versions of Kubernetes add more.
  - expression: >-
      variables.deleting || variables.pod.schedulerName == 'default-scheduler' &&
      variables.pod.affinity.all(kind, kind == 'nodeAffinity') &&
      variables.pod.all(field, field in ['containers', 'volumes', 'affinity', 'tolerations', 'restartPolicy', 'serviceAccount',
      'serviceAccountName', 'imagePullSecrets', 'dnsPolicy', 'schedulerName', 'securityContext', 'terminationGracePeriodSeconds']) &&
      object.spec.parallelism == 1 && !object.spec.?manualSelector.orValue(false) &&
      !has(object.spec.template.metadata.annotations) &&
      object.spec.template.metadata.?labels.orValue({}).all(key, key.matches('^(batch.kubernetes.io/)?(job-name|controller-uid)$'))
    message: a wipe Job may have only the fields that the agent sets; exempt these Jobs from webhooks that add others
{{- end }}

{{- if include "lvp.restricted" . }}
{{- include "lvp.restriction" (dict "root" . "group" "batch" "resource" "jobs" "rules" "lvp.restriction.jobs") }}
{{- end }}

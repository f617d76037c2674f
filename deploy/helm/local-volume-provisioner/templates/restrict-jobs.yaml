{{- /* With nodeRestriction, an agent creates only wipe Jobs for its own node, and deletes only those. */}}

{{- define "lvp.restriction.jobs" -}}
{{- $strict := include "lvp.strict" . }}
{{- $folders := list "/dev" (tpl .Values.stateDir . | clean) }}
{{- range include "lvp.classFolders" . | fromYamlArray }}
{{- $folders = concat $folders (list (clean .hostDir) .hostDir) }}
{{- end -}}
variables:
  - name: account
    expression: request.userInfo.username.split(':')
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
      request.operation != 'UPDATE' && request.namespace == variables.account[2] &&
      variables.job.metadata.name.startsWith('cleanup-') && variables.job.metadata.?labels.?pvuuid.hasValue() &&
      {{ include "lvp.cel.isNodeLabel" "variables.label" }}
    message: an agent may create and delete only wipe Jobs that are labelled for its own node
  # local-static-provisioner pins a Job by a nodeSelector. Of one that it left behind, the label is proof enough.
  - expression: >-
      variables.pinned || variables.deleting && variables.label == variables.node
      {{- if not $strict }} ||
      !has(variables.pod.affinity) && variables.pod.?nodeSelector[?'kubernetes.io/hostname'].orValue('') == variables.node
      {{- end }}
    message: a wipe Job must be pinned to the agent's own node
  {{- if $strict }}
  - expression: >-
      variables.deleting || variables.pod.?serviceAccountName.orValue('') == variables.account[3] &&
      variables.pod.containers.map(c, c.image) == [{{ tpl .Values.image . | toJson }}]
    message: a wipe Job must have the agent's account, and one container with the chart's image; an agent of an earlier release has to be replaced first
  {{- else }}
  # The Jobs of local-static-provisioner name no account, so their pods get a token of the account default.
  - expression: >-
      variables.deleting || variables.pod.?serviceAccountName.orValue('') == variables.account[3] ||
      variables.pod.?serviceAccountName.orValue('') == '' && [authorizer.serviceAccount(request.namespace, 'default').group('')].all(other,
      !other.resource('persistentvolumes').check('delete').allowed() &&
      !other.resource('pods').namespace(request.namespace).check('create').allowed())
    message: a wipe Job must have the agent's account, or none if the account default may neither delete PVs nor create pods
  {{- end }}
  {{- if include "lvp.checksClasses" . }}
  - expression: >-
      variables.deleting || variables.pod.?volumes.orValue([]).all(v, v.?hostPath.?path.orValue('') in {{ uniq $folders | toJson }})
    message: a wipe Job may mount only /dev, the stateDir and the hostDir of a class
  {{- else }}
  - expression: variables.deleting || variables.pod.?volumes.orValue([]).all(v, has(v.hostPath))
    message: a wipe Job may mount only host paths
  {{- end }}
  - expression: >-
      variables.deleting || size(variables.pod.containers) == 1 && variables.pod.containers.all(c,
      {{- if $strict }}
      c.?command.orValue([]) == ['/local-provisioner'] &&
      c.?args.orValue([]).map(a, a.find('^[^=]*')) == ['--state-dir', '--wipe-job'] &&
      c.?env.orValue([]).all(e, e.name == 'LOCAL_PV_BLKDEVICE') &&
      {{- end }}
      c.?env.orValue([]).all(e, !has(e.valueFrom)) &&
      c.all(field, field in ['name', 'image', 'imagePullPolicy', 'command', 'args', 'env', 'resources', 'securityContext',
      'volumeMounts', 'terminationMessagePath', 'terminationMessagePolicy']))
    message: a wipe Job may have one container, which runs only the agent's wipe and reads no Secret or ConfigMap
  # Fields are listed, and not excluded, because several can place a pod, and later versions of Kubernetes add more.
  # Unless strict, a webhook may add what reaches no other node. That excludes the labels that Services usually select by.
  - expression: >-
      variables.deleting || variables.pod.schedulerName == 'default-scheduler' &&
      variables.pod.?affinity.orValue({}).all(kind, kind == 'nodeAffinity') &&
      variables.pod.all(field, field in ['containers', 'volumes', 'affinity', 'tolerations', 'restartPolicy', 'serviceAccount',
      {{- if not $strict }}
      'nodeSelector', 'priorityClassName', 'runtimeClassName', 'automountServiceAccountToken', 'enableServiceLinks', 'dnsConfig',
      {{- end }}
      'serviceAccountName', 'imagePullSecrets', 'dnsPolicy', 'schedulerName', 'securityContext', 'terminationGracePeriodSeconds']) &&
      object.spec.parallelism == 1 && !object.spec.?manualSelector.orValue(false) &&
      {{- if $strict }}
      !has(object.spec.template.metadata.annotations) &&
      object.spec.template.metadata.?labels.orValue({}).all(key, key.matches('^(batch.kubernetes.io/)?(job-name|controller-uid)$'))
      {{- else }}
      !object.spec.template.metadata.?labels.orValue({}).exists(key, key.matches('^(app|k8s-app|(app.kubernetes.io/)?(name|component))$'))
      {{- end }}
    message: a wipe Job may have only the fields that the agent sets; exempt these Jobs from webhooks that add others
{{- end }}

{{- if and (include "lvp.restricted" .) (not (include "lvp.whyLeftOut" (list . "jobs"))) }}
{{- include "lvp.restriction" (dict "root" . "group" "batch" "resource" "jobs" "rules" "lvp.restriction.jobs") }}
{{- end }}

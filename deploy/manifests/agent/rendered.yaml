# Rendered from the chart by hack/manifests.sh. Change it with a kustomization of your own.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "local-volumes"
  namespace: "local-volumes"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "local-volumes-node-clusterrole"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
rules:
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list, watch]
  - apiGroups: [local-volume-provisioner.internal]
    resources: [localdrives]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [local-volume-provisioner.internal]
    resources: [localdrives/status]
    verbs: [patch]
  # No such resource exists. The admission policies recognize a renamed account by this rule.
  - apiGroups: [local-volume-provisioner.internal]
    resources: [noderestrictions]
    resourceNames: ["local-volumes"]
    verbs: [obey]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "local-volumes-node-binding"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: "local-volumes-node-clusterrole"
subjects:
  - kind: ServiceAccount
    name: "local-volumes"
    namespace: "local-volumes"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "local-volumes"
  namespace: "local-volumes"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "local-volumes"
  namespace: "local-volumes"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: "local-volumes"
subjects:
  - kind: ServiceAccount
    name: "local-volumes"
    namespace: "local-volumes"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: local-volumes-config
  namespace: "local-volumes"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
data:
  storageClassMap: |
    local-devices:
      hostDir: /mnt/devices
      mountDir: /mnt/devices
      volumeMode: Block
    local-disks:
      hostDir: /mnt/disks
      mountDir: /mnt/disks
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: "local-disks"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
provisioner: "kubernetes.io/no-provisioner"
reclaimPolicy: Delete
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: "local-devices"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
provisioner: "kubernetes.io/no-provisioner"
reclaimPolicy: Delete
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "local-volumes"
  namespace: "local-volumes"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: "local-static-provisioner"
      app.kubernetes.io/instance: "local-volumes"
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 1
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/component: agent
        app.kubernetes.io/instance: local-volumes
        app.kubernetes.io/name: local-static-provisioner
        app.kubernetes.io/part-of: local-volume-provisioner
      annotations:
        prometheus.io/path: /metrics
        prometheus.io/port: "8080"
        prometheus.io/scrape: "true"
    spec:
      serviceAccountName: "local-volumes"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - key: sig-storage-local-static-provisioner/agent-not-ready
          operator: Exists
      priorityClassName: system-node-critical
      containers:
        - name: provisioner
          image: "local-volume-provisioner:v0.3.0"
          args:
            - --leader-elect-resource-name=local-volumes-agent
          env:
            - name: MY_NODE_NAME
              valueFrom:
                fieldRef:
                  apiVersion: v1
                  fieldPath: spec.nodeName
            - name: MY_NAMESPACE
              valueFrom:
                fieldRef:
                  apiVersion: v1
                  fieldPath: metadata.namespace
            - name: JOB_CONTAINER_IMAGE
              value: "local-volume-provisioner:v0.3.0"
            - name: JOB_SERVICE_ACCOUNT
              value: "local-volumes"
            - name: JOB_STATE_HOST_DIR
              value: "/var/lib/local-volume-provisioner/local-volumes/local-volumes"
          ports:
            - name: metrics
              containerPort: 8080
          livenessProbe:
            failureThreshold: 3
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            failureThreshold: 3
            httpGet:
              path: /ready
              port: metrics
            periodSeconds: 10
            timeoutSeconds: 5
          startupProbe:
            failureThreshold: 90
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            privileged: true
          volumeMounts:
            - name: provisioner-config
              mountPath: /etc/provisioner/config
              readOnly: true
            - name: provisioner-state
              mountPath: /var/lib/local-volume-provisioner
            - name: provisioner-dev
              mountPath: /dev
            - name: disks-70281d1f7f
              mountPath: "/mnt/devices"
              mountPropagation: HostToContainer
            - name: disks-5803fadd94
              mountPath: "/mnt/disks"
              mountPropagation: HostToContainer
      volumes:
        - name: provisioner-config
          configMap:
            name: local-volumes-config
        - name: provisioner-state
          hostPath:
            path: "/var/lib/local-volume-provisioner/local-volumes/local-volumes"
            type: DirectoryOrCreate
        - name: provisioner-dev
          hostPath:
            path: /dev
        - name: disks-70281d1f7f
          hostPath:
            path: "/mnt/devices"
            type: DirectoryOrCreate
        - name: disks-5803fadd94
          hostPath:
            path: "/mnt/disks"
            type: DirectoryOrCreate
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "local-volumes-persistentvolumes"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [persistentvolumes]
        operations: [CREATE, UPDATE, DELETE]
        scope: "*"
  matchConditions:
    - expression: request.userInfo.username == 'system:serviceaccount:local-volumes:local-volumes'
        || request.userInfo.username.matches('^system:serviceaccount:[^:]+:.*local-volumes')
        && authorizer.group('local-volume-provisioner.internal').resource('noderestrictions').name('local-volumes').check('obey').allowed()
        && !authorizer.group('local-volume-provisioner.internal').resource('noderestrictions').name('local-volumes').check('wildcard').allowed()
      name: agent
  variables:
    - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
      name: node
    - expression: request.operation == 'CREATE'
      name: creating
    - expression: object.metadata.?labels[?'local-volume-provisioner/node'].orValue('')
      name: label
    - expression: object.spec.?storageClassName.orValue('')
      name: class
    - expression: object.spec.nodeAffinity.required.nodeSelectorTerms
      name: terms
    - expression: variables.terms[0].?matchExpressions[?0].?values.orValue([]) == [variables.node]
      name: pinnedByName
  validations:
    - expression: variables.node != ''
      message: 'nodeRestriction: this token names no node; use the token of a pod that
        runs on one'
      reason: Forbidden
    - expression: '[object, oldObject].all(pv, pv == null || has(pv.spec.local) && [pv.metadata.?annotations[?''pv.kubernetes.io/provisioned-by''].orValue('''')].all(by,
        [pv.metadata.?annotations[?''local-volume-provisioner/node-name''].orValue('''')].all(name,
        name in ['''', variables.node] && (by == '''' ? name != '''' : by.startsWith(''local-volume-provisioner-''
        + variables.node) && by.substring(size(''local-volume-provisioner-'' + variables.node)).matches(''^(-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})?$'')))))'
      message: 'nodeRestriction: an agent may write only local PVs whose provisioned-by
        and node-name annotations name its own node'
      reason: Forbidden
    - expression: 'object == null || variables.label == '''' || (size(variables.node)
        <= 63 ? variables.label == variables.node : variables.label.matches(''-[0-9a-f]{16}$'')
        && variables.label.substring(0, size(variables.label) - 17) == variables.node.substring(0,
        46).find(''^.*[^.-]''))'
      message: 'nodeRestriction: the label local-volume-provisioner/node must name the
        agent''s own node'
      reason: Forbidden
    - expression: request.operation != 'UPDATE' || object.spec.nodeAffinity == oldObject.spec.nodeAffinity
        && variables.class == oldObject.spec.?storageClassName.orValue('')
      message: 'nodeRestriction: an agent may not change a PV''s class or node affinity'
      reason: Forbidden
    - expression: '!variables.creating || variables.pinnedByName && size(variables.terms)
        == 1 || object.spec.local.path.matches(''^(/[^/]*[^/.][^/]*){2,}$'') && !object.spec.local.path.matches(
        ''^/(bin|boot|etc|lib|lib64|proc|root|run|sbin|sys|usr|var/(log|run|lib/(containerd|containers|docker|etcd|kubelet)))(/|$)|^/var/lib$'')'
      message: 'nodeRestriction: a new PV that may be for another node must not be in
        a system directory'
      reason: Forbidden
    - expression: '!variables.creating || variables.terms[0].?matchExpressions[?0].hasValue()
        && [variables.terms[0].matchExpressions[0]].all(here, here.key == ''kubernetes.io/hostname''
        && here.operator == ''In'' && size(here.values) == 1)'
      message: 'nodeRestriction: a new PV''s node affinity must start with one hostname'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "local-volumes-persistentvolumes"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  policyName: "local-volumes-persistentvolumes"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "local-volumes-localdrives"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - apiGroups: ["local-volume-provisioner.internal"]
        apiVersions: ['*']
        resources: [localdrives, localdrives/status]
        operations: [CREATE, UPDATE, DELETE]
        scope: "*"
  matchConditions:
    - expression: request.userInfo.username == 'system:serviceaccount:local-volumes:local-volumes'
        || request.userInfo.username.matches('^system:serviceaccount:[^:]+:.*local-volumes')
        && authorizer.group('local-volume-provisioner.internal').resource('noderestrictions').name('local-volumes').check('obey').allowed()
        && !authorizer.group('local-volume-provisioner.internal').resource('noderestrictions').name('local-volumes').check('wildcard').allowed()
      name: agent
  variables:
    - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
      name: node
  validations:
    - expression: variables.node != ''
      message: 'nodeRestriction: this token names no node; use the token of a pod that
        runs on one'
      reason: Forbidden
    - expression: '[object, oldObject].all(drive, drive == null || [drive.metadata.?labels[?''local-volume-provisioner/node''].orValue('''')].all(label,
        [drive.metadata.?ownerReferences.orValue([])].all(owners, owners.all(owner, owner.kind
        == ''Node'' && owner.name == variables.node) && (label == '''' ? drive == oldObject
        && size(owners) > 0 : (size(variables.node) <= 63 ? label == variables.node :
        label.matches(''-[0-9a-f]{16}$'') && label.substring(0, size(label) - 17) == variables.node.substring(0,
        46).find(''^.*[^.-]''))) && (size(owners) > 0 || request.operation != ''CREATE''
        && size(variables.node) <= 63))))'
      message: 'nodeRestriction: an agent may write only LocalDrives that are labelled
        for, and owned by, its own Node'
      reason: Forbidden
    - expression: object == null || object.?status.?node.orValue('') in ['', variables.node]
      message: 'nodeRestriction: a LocalDrive''s status must name the agent''s own node'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "local-volumes-localdrives"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  policyName: "local-volumes-localdrives"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "local-volumes-events"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [events]
        operations: [CREATE, UPDATE, DELETE]
        scope: "*"
  matchConditions:
    - expression: request.userInfo.username == 'system:serviceaccount:local-volumes:local-volumes'
        || request.userInfo.username.matches('^system:serviceaccount:[^:]+:.*local-volumes')
        && authorizer.group('local-volume-provisioner.internal').resource('noderestrictions').name('local-volumes').check('obey').allowed()
        && !authorizer.group('local-volume-provisioner.internal').resource('noderestrictions').name('local-volumes').check('wildcard').allowed()
      name: agent
  variables:
    - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
      name: node
  validations:
    - expression: variables.node != ''
      message: 'nodeRestriction: this token names no node; use the token of a pod that
        runs on one'
      reason: Forbidden
    - expression: request.operation != 'DELETE' && [object, oldObject].all(event, event
        == null || dyn(event).?source.?host.orValue('') == variables.node || dyn(event).?source.?host.orValue('')
        == '' && [dyn(event).?source.?component.orValue('')].all(by, by.startsWith('local-volume-provisioner-'
        + variables.node) && by.substring(size('local-volume-provisioner-' + variables.node)).matches('^(-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})?$')))
      message: 'nodeRestriction: an agent''s Events must name its own node as their source'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "local-volumes-leases"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - apiGroups: ["coordination.k8s.io"]
        apiVersions: [v1]
        resources: [leases]
        operations: [CREATE, UPDATE, DELETE]
        scope: "*"
  matchConditions:
    - expression: request.userInfo.username == 'system:serviceaccount:local-volumes:local-volumes'
        || request.userInfo.username.matches('^system:serviceaccount:[^:]+:.*local-volumes')
        && authorizer.group('local-volume-provisioner.internal').resource('noderestrictions').name('local-volumes').check('obey').allowed()
        && !authorizer.group('local-volume-provisioner.internal').resource('noderestrictions').name('local-volumes').check('wildcard').allowed()
      name: agent
  variables:
    - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
      name: node
    - expression: '''local-volumes-agent-'' + variables.node'
      name: lease
    - expression: object.metadata.?labels[?'local-volume-provisioner/node'].orValue('')
      name: label
  validations:
    - expression: variables.node != ''
      message: 'nodeRestriction: this token names no node; use the token of a pod that
        runs on one'
      reason: Forbidden
    - expression: 'request.operation != ''DELETE'' && request.namespace == request.userInfo.username.split('':'')[2]
        && (size(variables.lease) <= 253 ? object.metadata.name == variables.lease : object.metadata.name.matches(''-[0-9a-f]{16}$'')
        && object.metadata.name.substring(0, size(object.metadata.name) - 17) == variables.lease.substring(0,
        236).find(''^.*[^.-]'')) && (variables.label == '''' || (size(variables.node)
        <= 63 ? variables.label == variables.node : variables.label.matches(''-[0-9a-f]{16}$'')
        && variables.label.substring(0, size(variables.label) - 17) == variables.node.substring(0,
        46).find(''^.*[^.-]''))) && (size(variables.lease) <= 253 || [object, oldObject].all(lease,
        lease == null || lease.metadata.?ownerReferences.orValue([]).map(owner, owner.name)
        == [variables.node]))'
      message: 'nodeRestriction: an agent may write only its own node''s Lease'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "local-volumes-nodes"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes]
        operations: [CREATE, UPDATE, DELETE]
        scope: "*"
  matchConditions:
    - expression: request.userInfo.username == 'system:serviceaccount:local-volumes:local-volumes'
        || request.userInfo.username.matches('^system:serviceaccount:[^:]+:.*local-volumes')
        && authorizer.group('local-volume-provisioner.internal').resource('noderestrictions').name('local-volumes').check('obey').allowed()
        && !authorizer.group('local-volume-provisioner.internal').resource('noderestrictions').name('local-volumes').check('wildcard').allowed()
      name: agent
  variables:
    - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
      name: node
  validations:
    - expression: variables.node != ''
      message: 'nodeRestriction: this token names no node; use the token of a pod that
        runs on one'
      reason: Forbidden
    - expression: request.operation == 'UPDATE' && request.name == variables.node
      message: 'nodeRestriction: an agent may change only its own Node'
      reason: Forbidden
    - expression: '[[dyn(object.metadata), dyn(oldObject.metadata)], [dyn(object.spec),
        dyn(oldObject.spec)]].all(pair, pair.all(side, side.all(field, field in [''managedFields'',
        ''taints''] || pair[0][?field] == pair[1][?field]))) && object.spec.?taints.orValue([])
        == oldObject.spec.?taints.orValue([]).filter(taint, taint.key != "sig-storage-local-static-provisioner/agent-not-ready")'
      message: 'nodeRestriction: an agent may only lift the taint that provisionerNotReadyNodeTaintKey
        names'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "local-volumes-events"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  policyName: "local-volumes-events"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "local-volumes-leases"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  policyName: "local-volumes-leases"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "local-volumes-nodes"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  policyName: "local-volumes-nodes"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "local-volumes-jobs"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - apiGroups: ["batch"]
        apiVersions: [v1]
        resources: [jobs]
        operations: [CREATE, UPDATE, DELETE]
        scope: "*"
  matchConditions:
    - expression: request.userInfo.username == 'system:serviceaccount:local-volumes:local-volumes'
        || request.userInfo.username.matches('^system:serviceaccount:[^:]+:.*local-volumes')
        && authorizer.group('local-volume-provisioner.internal').resource('noderestrictions').name('local-volumes').check('obey').allowed()
        && !authorizer.group('local-volume-provisioner.internal').resource('noderestrictions').name('local-volumes').check('wildcard').allowed()
      name: agent
  variables:
    - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
      name: node
    - expression: request.userInfo.username.split(':')
      name: account
    - expression: request.operation == 'DELETE'
      name: deleting
    - expression: 'variables.deleting ? oldObject : object'
      name: job
    - expression: dyn(variables.job.spec.template.spec)
      name: pod
    - expression: variables.job.metadata.?labels[?'kubernetes.io/hostname'].orValue('')
      name: label
    - expression: variables.pod.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms.orValue([]).map(term,
        term.?matchFields.orValue([]).exists(r, r.key == 'metadata.name' && r.operator
        == 'In' && r.values == [variables.node])) == [true]
      name: pinned
  validations:
    - expression: variables.node != ''
      message: 'nodeRestriction: this token names no node; use the token of a pod that
        runs on one'
      reason: Forbidden
    - expression: 'request.operation != ''UPDATE'' && request.namespace == variables.account[2]
        && variables.job.metadata.name.startsWith(''cleanup-'') && variables.job.metadata.?labels.?pvuuid.hasValue()
        && (size(variables.node) <= 63 ? variables.label == variables.node : variables.label.matches(''-[0-9a-f]{16}$'')
        && variables.label.substring(0, size(variables.label) - 17) == variables.node.substring(0,
        46).find(''^.*[^.-]''))'
      message: 'nodeRestriction: an agent may create and delete only wipe Jobs that are
        labelled for its own node'
      reason: Forbidden
    - expression: variables.pinned || variables.deleting && variables.label == variables.node
        || !has(variables.pod.affinity) && variables.pod.?nodeSelector[?'kubernetes.io/hostname'].orValue('')
        == variables.node
      message: 'nodeRestriction: a wipe Job must be pinned to the agent''s own node'
      reason: Forbidden
    - expression: variables.deleting || variables.pod.?serviceAccountName.orValue('')
        == variables.account[3] || variables.pod.?serviceAccountName.orValue('') == ''
        && [authorizer.serviceAccount(request.namespace, 'default').group('')].all(other,
        !other.resource('persistentvolumes').check('delete').allowed() && !other.resource('pods').namespace(request.namespace).check('create').allowed())
      message: 'nodeRestriction: a wipe Job must have the agent''s account, or none if
        the account default may neither delete PVs nor create pods'
      reason: Forbidden
    - expression: variables.deleting || variables.pod.?volumes.orValue([]).all(v, has(v.hostPath))
      message: 'nodeRestriction: a wipe Job may mount only host paths'
      reason: Forbidden
    - expression: variables.deleting || size(variables.pod.containers) == 1 && variables.pod.containers.all(c,
        c.?env.orValue([]).all(e, !has(e.valueFrom)) && c.all(field, field in ['name',
        'image', 'imagePullPolicy', 'command', 'args', 'env', 'resources', 'securityContext',
        'volumeMounts', 'terminationMessagePath', 'terminationMessagePolicy']))
      message: 'nodeRestriction: a wipe Job may have one container, which runs only the
        agent''s wipe and reads no Secret or ConfigMap'
      reason: Forbidden
    - expression: variables.deleting || variables.pod.schedulerName == 'default-scheduler'
        && variables.pod.?affinity.orValue({}).all(kind, kind == 'nodeAffinity') && variables.pod.all(field,
        field in ['containers', 'volumes', 'affinity', 'tolerations', 'restartPolicy',
        'serviceAccount', 'nodeSelector', 'priorityClassName', 'runtimeClassName', 'automountServiceAccountToken',
        'enableServiceLinks', 'dnsConfig', 'serviceAccountName', 'imagePullSecrets', 'dnsPolicy',
        'schedulerName', 'securityContext', 'terminationGracePeriodSeconds']) && object.spec.parallelism
        == 1 && !object.spec.?manualSelector.orValue(false) && !object.spec.template.metadata.?labels.orValue({}).exists(key,
        key.matches('^(app|k8s-app|(app.kubernetes.io/)?(name|component))$'))
      message: 'nodeRestriction: a wipe Job may have only the fields that the agent sets;
        exempt these Jobs from webhooks that add others'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "local-volumes-jobs"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  policyName: "local-volumes-jobs"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "local-volumes-secrets"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [secrets]
        operations: [CREATE, UPDATE, DELETE]
        scope: "*"
  matchConditions:
    - expression: request.userInfo.username == 'system:serviceaccount:local-volumes:local-volumes'
        || request.userInfo.username.matches('^system:serviceaccount:[^:]+:.*local-volumes')
        && authorizer.group('local-volume-provisioner.internal').resource('noderestrictions').name('local-volumes').check('obey').allowed()
        && !authorizer.group('local-volume-provisioner.internal').resource('noderestrictions').name('local-volumes').check('wildcard').allowed()
      name: agent
  variables:
    - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
      name: node
  validations:
    - expression: variables.node != ''
      message: 'nodeRestriction: this token names no node; use the token of a pod that
        runs on one'
      reason: Forbidden
    - expression: request.operation == 'CREATE' && request.namespace == request.userInfo.username.split(':')[2]
        && object.metadata.name == 'local-volume-provisioner-recovery-key' && object.type
        == 'Opaque' && !has(object.metadata.ownerReferences)
      message: 'nodeRestriction: an agent may only create the Secret local-volume-provisioner-recovery-key,
        of type Opaque and with no owner'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "local-volumes-secrets"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: local-volumes
    app.kubernetes.io/name: local-static-provisioner
    app.kubernetes.io/part-of: local-volume-provisioner
spec:
  policyName: "local-volumes-secrets"
  validationActions: [Deny]

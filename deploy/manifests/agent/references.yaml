# Fields that have to follow a namePrefix or nameSuffix, and that not every version of Kustomize knows.
nameReference:
  - group: admissionregistration.k8s.io
    kind: ValidatingAdmissionPolicy
    fieldSpecs:
      - group: admissionregistration.k8s.io
        kind: ValidatingAdmissionPolicyBinding
        path: spec/policyName
  - kind: ServiceAccount
    version: v1
    fieldSpecs:
      - kind: DaemonSet
        path: spec/template/spec/containers/env/value  # JOB_SERVICE_ACCOUNT

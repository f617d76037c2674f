# The LocalDrive resource. Everything but the drive inventory works without it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rendered.yaml

# The agent alone. docs/chart.md shows how to point it at your images.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../crd
  - namespace.yaml
  - rendered.yaml
configurations:
  - references.yaml

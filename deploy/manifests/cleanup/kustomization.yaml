# The agent and the cleanup controller, which deletes the claims of deleted Nodes. Read docs/cleanup.md first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../agent
  - rendered.yaml

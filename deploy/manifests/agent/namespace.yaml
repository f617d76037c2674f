apiVersion: v1
kind: Namespace
metadata:
  name: local-volumes
  labels:
    pod-security.kubernetes.io/enforce: privileged

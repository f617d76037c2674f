#!/usr/bin/env bash
# Renders the plain manifests from the chart. With --check, it shows how they differ and changes nothing.
set -euo pipefail
# shellcheck source=hack/env.sh
source "$(dirname "$0")/env.sh"

[[ $* == "" || $* == --check ]] || die "unknown argument '$*'; give none, or --check"
need_tools helm

# render TEMPLATE...  Leaves out Helm's own labels, and the comments and blank lines that vary with its version.
render() {
  echo "# Rendered from the chart by hack/manifests.sh. Change it with a kustomization of your own."
  helm template local-volumes deploy/helm/local-volume-provisioner --namespace local-volumes \
    --values deploy/examples/bare-metal.yaml --set fullnameOverride=local-volumes \
    --set 'classes[0].wipeAfter=null,classes[1].wipeAfter=null' \
    --kube-version 1.30.0 --set nodeRestriction.checkClasses=false \
    --set cleanup.enabled=true --set 'cleanup.storageClassNames={local-disks,local-devices}' \
    "${@/#/--show-only=templates/}" |
    grep -vE '^(# Source: .*| *(helm.sh/chart|app.kubernetes.io/managed-by): .*|)$'
}

declare -A rendered
# Kustomize reads no file outside a kustomization's folder, so the CRD is copied.
rendered[crd]=$(echo "# Copied from the chart by hack/manifests.sh." && cat deploy/helm/local-volume-provisioner/crds/*.yaml)
rendered[agent]=$(render agent-rbac.yaml agent-config.yaml storageclasses.yaml agent.yaml \
  restrict-{volumes,drives,node,jobs,secrets}.yaml)
rendered[cleanup]=$(render cleanup-rbac.yaml cleanup.yaml)
for part in "${!rendered[@]}"; do
  file=deploy/manifests/$part/rendered.yaml
  if (($#)); then
    diff -u "$file" - <<<"${rendered[$part]}" || die "$file differs from the chart; run hack/manifests.sh"
  else
    echo "${rendered[$part]}" >"$file"
  fi
done

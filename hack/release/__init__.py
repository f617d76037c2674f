"""What hack/release.sh does. It uses only the standard library, git, skopeo, helm and an image builder."""

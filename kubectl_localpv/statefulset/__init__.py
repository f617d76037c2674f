"""`statefulset apply`: changes claim templates by making the set anew around its running pods."""

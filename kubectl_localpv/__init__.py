"""kubectl-localpv: the operator's command."""

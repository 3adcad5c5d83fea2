"""`--shrink`: a cluster's command on a laptop, with a small model of the same kind."""

"""How the ranks agree on hooks' requests, and reduce the metrics that hooks log."""

"""The real router in front of simulated replicas, beside round-robin and one pooled replica."""

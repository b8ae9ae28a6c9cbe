"""What users see of sharded weights and gradients."""

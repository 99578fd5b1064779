"""What the backward pass does that it may not need to: dense gradients of tables, and recomputation."""

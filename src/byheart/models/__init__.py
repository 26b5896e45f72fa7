"""Loading and running torch models: devices, batches, hooks and logits."""

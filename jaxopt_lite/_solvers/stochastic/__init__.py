"""Methods that see a batch of the data at a time, and the optimisers of optax."""

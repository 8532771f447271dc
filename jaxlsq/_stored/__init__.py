"""Results as plain data, for pickles and for `jax.export`."""

"""Pytree classes, control flow, compilation and sharding: all that depends on JAX's version or unstable API."""

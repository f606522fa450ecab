"""The rules of JAX's ordinary primitives."""

"""What judges a reply, and the tools that a model may call. No JAX."""

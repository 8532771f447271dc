"""How JAX differentiates the sealed jobs: from their equations, never through the solver."""

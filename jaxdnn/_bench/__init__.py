"""`python -m jaxdnn bench`: jaxdnn beside plain JAX and PyTorch. docs/speed.md has the method."""

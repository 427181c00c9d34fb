"""`jaxdnn.optim`."""

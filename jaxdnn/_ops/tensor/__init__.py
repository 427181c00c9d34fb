"""`jaxdnn.tensor`: many small functions on a map, a reduction and a transpose."""

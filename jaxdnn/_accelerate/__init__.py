"""`accelerate`: three passes over a function's graph.

The first recognises plain JAX ops and replaces each by a bare jaxdnn op. The second fuses the
bias, residual and activation round every jaxdnn op, whether it was recognised or written.
The third makes one op of certain pairs, such as a 1x1 convolution and its batch norm.
"""

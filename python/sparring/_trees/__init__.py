"""The private parts of `sparring.spans` and `sparring.arcs`."""

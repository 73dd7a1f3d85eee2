"""The private parts of `sparring.segments`."""

"""The parts of `sparring.chain`."""

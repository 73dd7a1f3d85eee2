"""Block-sparse layers, and the layer of experts."""

from sparring._blocks.functions import block_sparse_linear

__all__ = ["block_sparse_linear"]

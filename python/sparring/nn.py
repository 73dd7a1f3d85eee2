"""Modules."""

from sparring._align.modules import CTCLoss, RNNTLoss
from sparring._blocks.modules import BlockSparseLinear
from sparring._chain.crf import CRF
from sparring._linear.modules import MaskedLinear, SparseLinear

__all__ = ["CRF", "BlockSparseLinear", "CTCLoss", "MaskedLinear", "RNNTLoss", "SparseLinear"]

for _name in __all__:
    globals()[_name].__module__ = __name__  # pickles then name the public path

"""Alignments: grids, local alignments, CTC and the transducer."""

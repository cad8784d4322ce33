"""CPU operators, compiled by Numba for the processor at hand."""

"""Listing more images than one process should hold. `stages.py` gives the outline."""

"""Whole studies: those that a file describes, and those of the papers."""

"""One file per recursion."""

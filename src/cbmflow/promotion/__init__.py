"""One version beside another: the gate, and what changed."""

"""Finding, decoding, hashing and splitting images; the built-in sample."""

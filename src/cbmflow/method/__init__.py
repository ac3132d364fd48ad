"""The concept layer and the sparse head: arrays in, arrays out."""

"""The page on which a person checks and teaches the concepts."""

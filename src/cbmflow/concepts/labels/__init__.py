"""Answers to whether an image shows a concept: from a table, from the review page, or from a vision model."""

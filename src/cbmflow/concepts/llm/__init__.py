"""Asking a language model, and keeping its answers."""

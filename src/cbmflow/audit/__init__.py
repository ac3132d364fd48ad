"""Diagnostics as data."""

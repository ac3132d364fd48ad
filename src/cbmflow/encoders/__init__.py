"""Backbones and CLIP teachers, with their preprocessing."""

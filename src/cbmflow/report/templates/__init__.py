"""Jinja templates and the style sheet that they inline."""

"""A person's edits: reading a request, bans, corrections and suggestions."""

"""Pages that show an audit's data."""

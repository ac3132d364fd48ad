"""Where concepts come from, and the filters that thin them out."""

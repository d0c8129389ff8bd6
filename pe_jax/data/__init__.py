"""Reading text, tokenising it, and serving the prepared result."""

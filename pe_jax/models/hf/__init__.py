"""Models in Hugging Face's format: their families, loading them, and exporting ours."""

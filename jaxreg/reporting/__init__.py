"""Text and HTML tables, and plots."""

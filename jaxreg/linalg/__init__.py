"""Products, factorizations, rank and extended precision, with no statistics."""

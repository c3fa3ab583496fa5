"""How code runs: pytrees, pickling, precision, control flow, chunks and threads."""

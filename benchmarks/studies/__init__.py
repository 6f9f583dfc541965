"""Studies of the methods' quality. Each runs as `python -m benchmarks.studies.NAME` and prints Markdown tables."""

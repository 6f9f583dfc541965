"""daskdim's speed and memory beside its peers: `python -m benchmarks.speed --help`."""

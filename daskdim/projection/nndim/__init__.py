"""The nnDIM projection: from nearest neighbours to the information matrix, and on to its axes."""

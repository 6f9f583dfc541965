"""K-means under each cluster's own distance."""

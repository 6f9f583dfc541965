"""Nearest-neighbour searches. `cells` and `descent` load numba, so import them only where they are used."""

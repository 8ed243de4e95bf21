"""The DAGs, their placement on a cluster, presets, and the ways to start them."""

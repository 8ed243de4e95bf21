"""The steps of `melaflow adapt`, which fits a published run to a clinic's images."""

"""melaflow and its peers, timed side by side. docs/speed.md has the results."""

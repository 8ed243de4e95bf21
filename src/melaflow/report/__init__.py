"""Output for people: self-contained HTML pages, Markdown, CSV and the terminal."""

"""What a step or command does from start to end."""

"""What the other parts need of the process: import hooks, paths, and children's variables."""

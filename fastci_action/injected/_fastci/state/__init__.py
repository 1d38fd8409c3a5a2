"""Watches what one test leaves in its process for the next."""

"""The pytest plugin. `hooks.py` is what pytest loads."""

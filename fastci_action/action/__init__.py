"""The steps of action.yml. Only `poster` and `uninstalled` are given the token."""

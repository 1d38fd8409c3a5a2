"""The `fastci` command and the GitHub Action. Their interface is the command line, not Python.

`pipeline.py` has a pull request's stages in order, and each is a package here:
change, select, prune, reduce, order, execute, confirm, report, publish.
"""

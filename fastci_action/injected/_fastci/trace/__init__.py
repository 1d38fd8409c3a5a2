"""Records what a process runs, reads and starts. It enters every process of a test."""

"""Takes a report to GitHub: as a comment, annotations and a job summary."""

"""The one `Report` value, and its forms: JSON, the comment, HTML, JUnit and the terminal."""

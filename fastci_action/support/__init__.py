"""Small tools that any stage may use."""

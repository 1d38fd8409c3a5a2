"""Finds a test's sizes, and runs it with smaller ones."""

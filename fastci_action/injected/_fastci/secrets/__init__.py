"""Finds and masks secrets. FastCI's own process imports it too, so its imports are relative."""

"""Defining, parsing and resolving settings."""

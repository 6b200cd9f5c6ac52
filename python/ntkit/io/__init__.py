"""Reads users' files and writes results."""

"""Runs the scheduler inside an unmodified OpenStack Mistral."""

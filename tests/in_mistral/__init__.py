"""Tests that need OpenStack Mistral installed. They have their own tox environments."""

"""Adapters to oslo.service, oslo.db and oslo.context. Each works without the others."""

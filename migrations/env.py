"""Runs the migrations on the connection that `mistral-sched db upgrade` has opened and locked."""

from alembic import context

from mistral_sched.stores.sql import schema

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=schema.metadata,
    version_table=schema.VERSION_TABLE,
)
with context.begin_transaction():
    context.run_migrations()

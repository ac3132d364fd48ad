"""Prefect tasks, one file a step: read inputs, call the library, write outputs."""

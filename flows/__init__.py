"""Prefect flows: the order of the steps. Start at train.py."""

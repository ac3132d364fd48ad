"""Prefect flows: the order of the steps, and the server that records them."""

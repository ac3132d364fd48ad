"""What a run needs around its steps: its context and inputs, the cache, Dask, servers and the webhook."""

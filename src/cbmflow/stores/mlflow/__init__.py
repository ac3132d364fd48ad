"""MLflow: runs, and the registered versions of the model."""

"""The method as scikit-learn estimators. The pipeline trains through them too."""

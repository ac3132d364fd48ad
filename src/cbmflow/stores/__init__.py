"""The workspace, and one module for each tool that keeps something in it."""

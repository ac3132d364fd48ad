"""One module a source of concepts. docs/extending.md adds one."""

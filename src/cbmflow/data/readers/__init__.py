"""One module a kind of data. docs/extending.md adds one."""

"""One module a check. docs/extending.md adds one."""

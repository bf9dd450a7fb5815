"""cobnut for users of other libraries. Each module imports its library, so import it by name."""

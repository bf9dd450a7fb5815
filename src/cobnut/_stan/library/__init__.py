"""Stan's built-in functions, as tables. The facts are from the Stan Functions Reference, version 2.39."""

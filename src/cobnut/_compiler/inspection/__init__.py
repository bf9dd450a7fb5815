"""The verifier and the printer, for those who work on the compiler. Nothing else in the package imports them."""

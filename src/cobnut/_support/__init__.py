"""What every package needs of Python and of torch: the user's source lines, and torch's private names."""

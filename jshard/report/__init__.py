"""Shows what a program moves and holds, and how an array is split."""

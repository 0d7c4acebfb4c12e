"""What a release promises to later ones: its interfaces, and what it has stored."""

"""Which of the user's files are sent, and how they are packed."""

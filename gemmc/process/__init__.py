"""What gemmc needs of the process that it runs in: its system, its forks and its terminal."""

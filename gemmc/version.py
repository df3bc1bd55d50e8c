"""The release's number. Packaging reads it from here."""

__version__ = "0.1.0"

"""The exact search, written once above the backends."""

"""Implementations that call a vendor's library, one library a file."""

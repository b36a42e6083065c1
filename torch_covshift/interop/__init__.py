"""Adapters for other libraries. Each submodule imports its library, so none is imported here."""

"""The rules of gathers and scatters."""

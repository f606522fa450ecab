"""The only code that moves rows between devices."""

"""`python -m jshard.doctor` checks and times every kernel on the devices that it finds."""

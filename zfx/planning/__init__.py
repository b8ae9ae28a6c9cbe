"""Memory and time, predicted without a device."""

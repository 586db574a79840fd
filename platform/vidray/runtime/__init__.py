"""Process environment: devices, precision, limits, logging, progress and settings."""

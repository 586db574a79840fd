"""File access: locations, atomic writes, checksums, JSON, retries and the disk cache."""

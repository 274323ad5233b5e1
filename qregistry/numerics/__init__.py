"""Number formats, and how floats become codes. Nothing here knows of files or devices."""

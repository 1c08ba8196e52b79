"""Maps weight names to bytes in files, and keeps reshaping and casting them lazy."""

"""Looking after what is stored: retention, deletion and backups."""

"""Pages, charts and the stand-alone report."""

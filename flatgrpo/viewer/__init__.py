"""From run folders to the pages that report.py writes."""

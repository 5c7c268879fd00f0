"""From a step's rows to the page that report.py writes.

May import runfolder/, config.py and support/.
"""

"""What every part needs: errors, logs and atomic writes, the user's files, the command line, the life of processes.

Imports nothing of ours from outside this folder, and no torch, so that a mistyped key is reported at once.
"""

"""From files and messages to tokens: tables, prompts, chat templates, tool calls, and supervised conversations.

May import modeling/, config.py and support/.
"""

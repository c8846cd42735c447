"""Training and evaluation. This file imports nothing, so that the command line can read the options without torch."""

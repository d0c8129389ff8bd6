"""Readers of users' files, one for each format or kind of data set."""

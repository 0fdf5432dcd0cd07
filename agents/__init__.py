"""The Mesa agents (users, groups and the server), their messages and their components."""

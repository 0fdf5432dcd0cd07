"""The scenario schema, its loading and saving, the component registry and the shipped files."""

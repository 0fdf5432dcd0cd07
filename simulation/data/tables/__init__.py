"""The table reader: from a file, a DataFrame or inline rows to columns with known roles."""

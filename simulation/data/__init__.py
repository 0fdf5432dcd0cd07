"""Input data: the table reader, known data sets, the synthetic generator and the split."""

"""`summarize`: one answer for each group of rows, however many they are."""

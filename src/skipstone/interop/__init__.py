"""Users' files and data frames, as SQL that reads them."""

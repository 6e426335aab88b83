"""The advisor: from the history of queries to the copies, summaries and views that pay best."""

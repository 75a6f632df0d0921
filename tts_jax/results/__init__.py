"""`Result`, and the statistics, rate fits, plots and storage behind its methods."""

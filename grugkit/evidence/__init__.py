"""What a sweep found, and how sure it is: the run, intervals, pairs and the verdict."""
